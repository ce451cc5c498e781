package client

import (
	"context"
	"crypto/ecdsa"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "metropolis.local/proto/metropolis/v1"
)

// Claim returns the owner's credentials for a new cluster, given the key and the secret that went
// into its first node's bootstrap parameters. It waits for that node to boot until ctx ends.
func Claim(ctx context.Context, endpoint string, ownerKey *ecdsa.PrivateKey, secret []byte) (Credentials, error) {
	if len(secret) == 0 {
		return Credentials{}, errors.New("the bootstrap secret is empty")
	}
	address, err := hostPort(endpoint, curatorPort)
	if err != nil {
		return Credentials{}, err
	}
	conn, err := dialUnverified(address)
	if err != nil {
		return Credentials{}, err
	}
	defer func() { _ = conn.Close() }()

	for {
		reply, err := pb.NewEnrolmentClient(conn).ClaimCluster(ctx, &pb.ClaimClusterRequest{}, grpc.WaitForReady(true))
		switch status.Code(err) {
		case codes.OK:
			creds, err := verifyClaim(reply, ownerKey, secret)
			if err != nil {
				return Credentials{}, fmt.Errorf("claiming the cluster at %s: %w", address, err)
			}
			return creds, nil
		case codes.Unavailable, codes.ResourceExhausted, codes.DeadlineExceeded, codes.Canceled:
		default:
			return Credentials{}, fmt.Errorf("claiming the cluster at %s: %w", address, err)
		}
		select {
		case <-time.After(100 * time.Millisecond):
		case <-ctx.Done():
			return Credentials{}, fmt.Errorf("waiting for the curator at %s: %w", address, context.Cause(ctx))
		}
	}
}

// dialUnverified is for ClaimCluster alone. There is no CA to verify against yet, nothing secret is
// sent, and the reply proves itself.
func dialUnverified(address string) (*grpc.ClientConn, error) {
	return dial(address, &tls.Config{MinVersion: tls.VersionTLS13, ServerName: curatorName, InsecureSkipVerify: true})
}

// proves reports whether someone who knew secret has vouched for a CA's certificate.
func proves(proof, secret, authority []byte) bool {
	mac := hmac.New(sha256.New, secret)
	mac.Write(authority)
	return hmac.Equal(mac.Sum(nil), proof)
}

func verifyClaim(reply *pb.ClaimClusterResponse, ownerKey *ecdsa.PrivateKey, secret []byte) (Credentials, error) {
	if !proves(reply.GetProof(), secret, reply.GetAuthority()) {
		return Credentials{}, errors.New("it does not know the bootstrap secret, so it is another cluster")
	}
	authority, err := x509.ParseCertificate(reply.GetAuthority())
	if err != nil {
		return Credentials{}, fmt.Errorf("the CA certificate: %w", err)
	}
	certificate, err := x509.ParseCertificate(reply.GetOwnerCertificate())
	if err != nil {
		return Credentials{}, fmt.Errorf("the owner's certificate: %w", err)
	}
	creds := Credentials{Key: ownerKey, Certificate: certificate, Authority: authority}
	return creds, creds.Validate()
}

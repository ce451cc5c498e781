package client_test

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"strings"
	"testing"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

func (s *server) RecoverUser(context.Context, *pb.RecoverUserRequest) (*pb.RecoverUserResponse, error) {
	return &pb.RecoverUserResponse{}, nil
}

func TestRecoveryTalksOnlyToACuratorOfTheKeysCluster(t *testing.T) {
	ca, otherCA := issue(nil), issue(nil)
	keys := []client.RecoveryKey{{Signer: issue(nil).Key, Secret: []byte("older")}, {Signer: issue(nil).Key, Secret: []byte("secret")}}
	for name, c := range map[string]struct {
		secret string
		server client.Credentials
		want   string
	}{
		"genuine":        {"secret", issue(&ca, "curator.metropolis.local"), ""},
		"another proof":  {"other", issue(&ca, "curator.metropolis.local"), "another cluster's"},
		"a copied proof": {"secret", issue(&otherCA, "curator.metropolis.local"), "unknown authority"},
		"a mere node":    {"secret", issue(&ca, "node.metropolis.local"), "not curator.metropolis.local"},
	} {
		t.Run(name, func(t *testing.T) {
			s := &server{claim: func() (*pb.ClaimClusterResponse, error) {
				mac := hmac.New(sha256.New, []byte(c.secret))
				mac.Write(ca.Certificate.Raw)
				return &pb.ClaimClusterResponse{Authority: ca.Certificate.Raw, RecoveryProof: mac.Sum(nil)}, nil
			}}
			recovery, err := client.DialRecovery(t.Context(), s.start(t, c.server).address, keys...)
			if err == nil {
				defer recovery.Close()
				_, err = recovery.RecoverUser(t.Context(), &pb.RecoverUserRequest{})
			}
			if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want %q", err, c.want)
			}
		})
	}
}

package mgmt

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"net"
	"runtime/pprof"
	"testing"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"k8s.io/client-go/tools/clientcmd"

	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/trust/pki"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestTree(t *testing.T) {
	f := newFixture().start(t)
	got := must(f.debug.GetTree(t.Context(), &pb.GetTreeRequest{})).GetServices()
	if len(got) != 2 || got[0].GetNote() != "booted" || got[1].GetPath() != "mgmt" || got[1].GetState() != "healthy" {
		t.Errorf("got %v", got)
	}
}

func TestProfile(t *testing.T) {
	f := newFixture().start(t)
	get := func(name string, duration time.Duration) ([]*pb.GetProfileResponse, error) {
		return drain(f.debug.GetProfile(t.Context(), &pb.GetProfileRequest{Name: name, Duration: durationpb.New(duration)}))
	}
	for name, unit := range map[string]string{"cpu": "nanoseconds", "heap": "inuse_space"} {
		var profile bytes.Buffer
		for _, piece := range must(get(name, time.Millisecond)) {
			profile.Write(piece.GetData())
		}
		if !bytes.Contains(must(io.ReadAll(must(gzip.NewReader(&profile)))), []byte(unit)) {
			t.Errorf("the %s profile does not measure %s", name, unit)
		}
	}
	_, err := get("hep", 0)
	wantError(t, err, codes.InvalidArgument, "heap")
	_, err = get("cpu", time.Hour)
	wantError(t, err, codes.InvalidArgument, "at most 5m")

	check(t, pprof.StartCPUProfile(io.Discard))
	defer pprof.StopCPUProfile()
	_, err = get("cpu", time.Second)
	wantError(t, err, codes.FailedPrecondition, "another CPU profile")
}

// curator issues the debug administrator's certificate, or fails with err.
type curator struct {
	pb.UnimplementedCuratorServer
	authority *pki.Cluster
	err       error
}

func (c *curator) IssueKubernetesCertificate(_ context.Context, req *pb.IssueKubernetesCertificateRequest) (*pb.IssueKubernetesCertificateResponse, error) {
	return &pb.IssueKubernetesCertificateResponse{
		Certificate: must(c.authority.IssueUser(req.GetIdentity().String(), req.GetPublicKey())),
		Authorities: &pb.KubernetesAuthorities{Identity: c.authority.Root.Certificate.Raw},
	}, c.err
}

func getKubeconfig(t *testing.T, roles *pb.Roles, curatorErr error) (*pb.GetKubeconfigResponse, error) {
	f := newFixture()
	f.Status = func() *pb.GetStatusResponse {
		return &pb.GetStatusResponse{Node: &pb.Node{Name: "node-1", Roles: roles, Status: &pb.NodeStatus{ExternalAddress: "2001:db8::1"}}}
	}
	server := rpc.NewServer(must(f.cluster.NewCurator(f.Credentials.ID())), allowAll, zap.NewNop())
	pb.RegisterCuratorServer(server, &curator{authority: f.cluster, err: curatorErr})
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	f.Curator = pb.NewCuratorClient(dial(t, listener, f.Credentials, identity.CuratorName))
	return f.start(t).debug.GetKubeconfig(t.Context(), &pb.GetKubeconfigRequest{})
}

func TestKubeconfig(t *testing.T) {
	controller := &pb.Roles{KubernetesController: &pb.Roles_KubernetesController{}}
	kubeconfig := must(getKubeconfig(t, controller, nil)).GetKubeconfig()
	config := must(clientcmd.RESTConfigFromKubeConfig([]byte(kubeconfig)))
	leaf := must(tls.X509KeyPair(config.CertData, config.KeyData)).Leaf
	if config.Host != "https://[2001:db8::1]:6443" || leaf.Subject.CommonName != "KUBERNETES_IDENTITY_DEBUG_ADMIN" {
		t.Errorf("it reaches %s as %s", config.Host, leaf.Subject)
	}
	authority, _ := pem.Decode(config.CAData)
	check(t, leaf.CheckSignatureFrom(must(x509.ParseCertificate(authority.Bytes))))

	_, err := getKubeconfig(t, &pb.Roles{KubernetesWorker: &pb.Roles_KubernetesWorker{}}, nil)
	wantError(t, err, codes.FailedPrecondition, "not a KubernetesController")
	_, err = getKubeconfig(t, controller, status.Error(codes.Internal, "no quorum"))
	wantError(t, err, codes.Unavailable, "the curator issued no certificate: no quorum")
}

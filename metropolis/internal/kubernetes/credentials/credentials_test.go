package credentials

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/transport"

	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// issuer is a curator that dates certificates as the real one does.
type issuer struct {
	pb.CuratorClient
	lifetime time.Duration
	down     atomic.Bool
	issued   atomic.Int32
}

func (i *issuer) IssueKubernetesCertificate(_ context.Context, request *pb.IssueKubernetesCertificateRequest, _ ...grpc.CallOption) (*pb.IssueKubernetesCertificateResponse, error) {
	if i.down.Load() {
		return nil, errors.New("no quorum")
	}
	public, err := x509.ParsePKIXPublicKey(request.GetPublicKey())
	if err != nil {
		return nil, err
	}
	signer, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(i.lifetime)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, signer)
	i.issued.Add(1)
	return &pb.IssueKubernetesCertificateResponse{
		Certificate: der,
		Authorities: &pb.KubernetesAuthorities{Identity: der, Aggregation: der, KubeletServing: der},
	}, err
}

// keep runs Keep in a tree that lasts as long as the test.
func keep(t *testing.T, curator *issuer) (files Files, err error) {
	source := Source{Curator: curator, Dir: t.TempDir()}
	kept, ended := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(ended)
		_ = supervisor.New(logtree.New()).Run(t.Context(), func(ctx context.Context) error {
			files, err = source.Keep(ctx, pb.KubernetesIdentity_KUBERNETES_IDENTITY_KUBE_PROXY)
			close(kept)
			return supervisor.Wait(ctx)
		})
	}()
	t.Cleanup(func() { <-ended })
	<-kept
	return files, err
}

func load(t *testing.T, files Files) *x509.Certificate {
	t.Helper()
	synctest.Wait()
	pair, err := tls.LoadX509KeyPair(files.Pair, files.Pair)
	check(t, err)
	return pair.Leaf
}

func TestRenewsAtHalfLife(t *testing.T) {
	for _, lifetime := range []time.Duration{2 * time.Minute, 24 * time.Hour} {
		synctest.Test(t, func(t *testing.T) {
			curator := &issuer{lifetime: lifetime}
			files, err := keep(t, curator)
			check(t, err)
			for round := range int32(3) {
				before := load(t, files)
				time.Sleep(lifetime/2 - time.Second)
				if !load(t, files).Equal(before) || curator.issued.Load() != round+1 {
					t.Fatalf("a %s certificate was renewed early", lifetime)
				}
				time.Sleep(time.Second)
				after := load(t, files)
				if time.Until(after.NotAfter) != lifetime {
					t.Fatalf("a %s certificate was not renewed at half-life", lifetime)
				}
				if string(after.RawSubjectPublicKeyInfo) != string(before.RawSubjectPublicKeyInfo) {
					t.Fatal("the key changed")
				}
			}
		})
	}
}

func TestOutlastsAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		curator := &issuer{lifetime: 2 * time.Minute}
		files, err := keep(t, curator)
		check(t, err)
		before := load(t, files)
		curator.down.Store(true)
		time.Sleep(10 * time.Minute)
		if !load(t, files).Equal(before) {
			t.Fatal("a failed renewal changed the file")
		}
		curator.down.Store(false)
		time.Sleep(10 * time.Second)
		if time.Now().After(load(t, files).NotAfter) {
			t.Fatal("the certificate is still expired")
		}
	})
}

func TestClockAheadOfTheCurator(t *testing.T) {
	if _, err := keep(t, &issuer{lifetime: -time.Minute}); !strings.Contains(fmt.Sprint(err), "clock") {
		t.Errorf("got %v, want an error that names the clock", err)
	}
}

func TestClientsReloadThePair(t *testing.T) {
	files, err := keep(t, &issuer{lifetime: time.Hour})
	check(t, err)
	const server = "https://127.0.0.1:1"
	path, err := files.Kubeconfig(server)
	check(t, err)
	fromFile, err := clientcmd.BuildConfigFromFlags("", path)
	check(t, err)
	settings, err := fromFile.TransportConfig()
	check(t, err)
	client, err := transport.TLSConfigFor(settings)
	check(t, err)
	_, err = client.GetClientCertificate(nil)
	check(t, err)
	if fromFile.Host != server || fromFile.CAFile != files.IdentityCA || !settings.TLS.ReloadTLSFiles {
		t.Errorf("the kubeconfig gives %v, and reloads: %t", fromFile, settings.TLS.ReloadTLSFiles)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

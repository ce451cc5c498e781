package mgmt

import (
	"context"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"metropolis.local/metropolis/internal/system/machine"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/trust/pki"
	"metropolis.local/metropolis/internal/trust/rpc"
	"metropolis.local/metropolis/node/internal/journal"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// must unwraps the result of a step that only sets a test up.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, code codes.Code, text string) {
	t.Helper()
	if s := status.Convert(err); s.Code() != code || !strings.Contains(s.Message(), text) {
		t.Errorf("got %v, want %v with %q", err, code, text)
	}
}

// drain reads a stream to its end.
func drain[T any](stream grpc.ServerStreamingClient[T], err error) ([]*T, error) {
	var all []*T
	for err == nil {
		var message *T
		if message, err = stream.Recv(); err == nil {
			all = append(all, message)
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return all, err
}

func allowAll(context.Context, identity.Caller, pb.Permission) error { return nil }

// A fixture is a Server on loopback. Set it up, then call start.
type fixture struct {
	Server
	logs     *logtree.Tree
	kernel   kernel
	cluster  *pki.Cluster
	listener net.Listener

	// These are the owner's.
	management pb.NodeManagementClient
	debug      pb.NodeDebugClient
}

func newFixture() *fixture {
	f := &fixture{cluster: must(pki.OpenCluster(must(pki.NewCluster())))}
	f.Credentials, f.Authorize, f.logs = f.certify(f.cluster.IssueNode), allowAll, logtree.New()
	f.Tree, f.Logs, f.Machine = supervisor.New(f.logs), journal.New(f.logs, ""), &machine.Machine{}
	return f
}

func (f *fixture) certify(issue func(publicKey []byte) ([]byte, error)) *identity.Credentials {
	key := must(identity.NewKey())
	certificate := must(issue(must(x509.MarshalPKIXPublicKey(key.Public()))))
	return must(identity.NewCredentials(key, certificate, f.cluster.Root.Certificate.Raw))
}

func (f *fixture) start(t *testing.T) *fixture {
	f.listener = must(net.Listen("tcp", "127.0.0.1:0"))
	var wg sync.WaitGroup
	t.Cleanup(wg.Wait)
	wg.Go(func() {
		err := f.Tree.Run(t.Context(), func(ctx context.Context) error {
			supervisor.Note(ctx, "booted")
			supervisor.Start(ctx, "mgmt", func(ctx context.Context) error { return f.serve(ctx, f.listener, f.kernel) })
			return supervisor.Wait(ctx)
		})
		if err != nil {
			t.Error(err)
		}
	})
	owner := f.certify(func(key []byte) ([]byte, error) { return f.cluster.IssueUser(identity.Owner, key) })
	conn := dial(t, f.listener, owner, f.Credentials.ID())
	f.management, f.debug = pb.NewNodeManagementClient(conn), pb.NewNodeDebugClient(conn)
	return f
}

func dial(t *testing.T, server net.Listener, as *identity.Credentials, name string) *grpc.ClientConn {
	conn := must(rpc.Dial(server.Addr().String(), as.ClientTLS(name)))
	t.Cleanup(func() { check(t, conn.Close()) })
	return conn
}

func TestStatusNeedsAUserWhoStillCounts(t *testing.T) {
	f := newFixture()
	want := &pb.GetStatusResponse{Node: &pb.Node{Name: "node-1"}}
	f.Status = func() *pb.GetStatusResponse { return want }
	f.Authorize = func(_ context.Context, caller identity.Caller, _ pb.Permission) error {
		if caller.Name != identity.Owner {
			return status.Error(codes.PermissionDenied, "revoked")
		}
		return nil
	}
	f.start(t)
	if got, err := f.management.GetStatus(t.Context(), &pb.GetStatusRequest{}); !proto.Equal(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
	former := f.certify(func(key []byte) ([]byte, error) { return f.cluster.IssueUser("former", key) })
	_, err := pb.NewNodeManagementClient(dial(t, f.listener, former, identity.AnyNodeName)).GetStatus(t.Context(), &pb.GetStatusRequest{})
	wantError(t, err, codes.PermissionDenied, "revoked")
}

func TestUpdateAddressesIsToldItsCaller(t *testing.T) {
	f := newFixture()
	f.Status = named("rack7")
	f.UpdateAddresses = func(caller identity.Caller, req *pb.UpdateAddressesRequest) error {
		if req.GetAddresses()[caller.ID] == "" {
			return status.Error(codes.PermissionDenied, "not yours")
		}
		return nil
	}
	f.start(t)
	peer := f.certify(f.cluster.IssueNode)
	req := &pb.UpdateAddressesRequest{Addresses: map[string]string{peer.ID(): "192.0.2.1"}}
	_, err := pb.NewNodeManagementClient(dial(t, f.listener, peer, identity.AnyNodeName)).UpdateAddresses(t.Context(), req)
	check(t, err)
	_, err = f.management.UpdateAddresses(t.Context(), req)
	wantError(t, err, codes.PermissionDenied, "not yours")
}

func TestLogs(t *testing.T) {
	f := newFixture().start(t)
	f.logs.Logger("a").Debug("one")
	f.logs.Logger("a.b").Warn("two\xff")
	f.logs.Logger("c").DPanic("three")
	one, two, three := "a SEVERITY_DEBUG one", `a.b SEVERITY_WARNING two\xff`, "c SEVERITY_ERROR three"
	for req, want := range map[*pb.GetLogsRequest][]string{
		{}:                                 {one, two, three},
		{Text: "THR"}:                      {three},
		{Path: "b"}:                        {two},
		{Since: durationpb.New(time.Hour)}: {one, two, three},
		{Since: durationpb.New(1)}:         nil,
		{Path: "a"}:                        {one, two},
		{Tail: proto.Uint32(1)}:            {three},
		{Tail: proto.Uint32(0)}:            nil,
		{Path: "mgmt"}:                     nil,
		{MinSeverity: pb.Severity_SEVERITY_WARNING}: {two, three},
	} {
		var got []string
		for _, r := range must(drain(f.management.GetLogs(t.Context(), req))) {
			e := r.GetEntry()
			got = append(got, e.GetPath()+" "+e.GetSeverity().String()+" "+e.GetMessage())
		}
		if !slices.Equal(got, want) {
			t.Errorf("%v: got %q, want %q", req, got, want)
		}
	}
	_, err := drain(f.management.GetLogs(t.Context(), &pb.GetLogsRequest{Path: "kublet"}))
	wantError(t, err, codes.NotFound, `"kublet"`)
	_, err = drain(f.management.GetLogs(t.Context(), &pb.GetLogsRequest{MinSeverity: 99}))
	wantError(t, err, codes.InvalidArgument, "99")
	f.logs.Logger("c.b.deeper").Info("four")
	_, err = drain(f.management.GetLogs(t.Context(), &pb.GetLogsRequest{Path: "b", Follow: true}))
	wantError(t, err, codes.InvalidArgument, "any of a.b, c.b")
}

func TestFollowLogs(t *testing.T) {
	f := newFixture().start(t)
	stream := must(f.management.GetLogs(t.Context(), &pb.GetLogsRequest{Path: "later", Follow: true}))
	for _, message := range []string{"one", "two"} {
		f.logs.Logger("other").Info("not wanted")
		f.logs.Logger("some.later").Info(message)
		if got, err := stream.Recv(); got.GetEntry().GetMessage() != message {
			t.Fatalf("got %v, %v", got, err)
		}
	}
}

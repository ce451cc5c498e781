package cli

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	cryptorand "crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"metropolis.local/metropolis/cli/internal/contexts"
	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/internal/ports"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// asMetroctl makes the test binary metroctl, for kubectl and for its credential plugin.
const asMetroctl = "METROCTL_TEST_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(asMetroctl) != "" {
		os.Exit(Main())
	}
	goleak.VerifyTestMain(m, goleak.IgnoreCurrent())
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// cluster stands in for the servers of a cluster, to put metroctl in states that a real one does not
// stay in. It knows none of the curator's rules, and refuses only what a test tells it to. Ports are
// fixed, so each node has a loopback address of its own.
type cluster struct {
	t      *testing.T
	ca     client.Credentials
	subnet string
	stop   map[string]func() // by "NAME/curator", "NAME/node" and "NAME/apiserver"

	mu       sync.Mutex // guards the rest, and all that it points to
	nodes    []*pb.Node
	floating string
	// bootstrap is what the cluster proves a claim with.
	bootstrap *storedv1.Bootstrap
	noQuorum  bool
	position  *pb.Position
	// restarting is how many more times a node fails to give its status.
	restarting int
	// refusals are the answers to the next changes of roles and deletions, in order.
	refusals []error
	// stuck nodes do not follow their roles.
	stuck     map[string]bool
	told      map[string]map[string]string
	issued    int
	shutdowns []string
	kube      kubernetesState
	backups   backupState
}

// newCluster starts node-1, node-2, ... with the given roles, and a context that knows of node-1.
func newCluster(t *testing.T, roles ...string) *cluster {
	isolate(t)
	key := must(ecdsa.GenerateKey(elliptic.P256(), cryptorand.Reader))
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "CA"}, IsCA: true, BasicConstraintsValid: true, NotAfter: time.Now().Add(time.Hour)}
	ca := must(x509.ParseCertificate(must(x509.CreateCertificate(cryptorand.Reader, template, template, key.Public(), key))))
	c := &cluster{
		t:      t,
		ca:     client.Credentials{Key: key, Certificate: ca},
		subnet: fmt.Sprintf("127.%d.%d.", 100+rand.IntN(100), rand.IntN(256)),
		stop:   map[string]func(){},
		stuck:  map[string]bool{},
		told:   map[string]map[string]string{},
	}
	for i, text := range roles {
		set, _ := parseRoles(text)
		node := &pb.Node{
			Id:           fmt.Sprintf("metropolis-%c%031d", 'a'+i, 0),
			Name:         fmt.Sprint("node-", i+1),
			State:        pb.NodeState_NODE_STATE_UP,
			Roles:        set.proto(),
			Status:       &pb.NodeStatus{ExternalAddress: c.address(i + 1), Version: "v1"},
			Health:       pb.Health_HEALTH_HEALTHY,
			HeartbeatAge: durationpb.New(1500 * time.Millisecond),
		}
		c.follow(node)
		c.locked(func() { c.nodes = append(c.nodes, node) })
		c.boot(node, c.address(i+1))
	}
	saved := &contexts.Context{Name: "test", Credentials: c.issue(nil), Memory: contexts.Memory{Endpoints: []string{c.address(1)}}}
	if err := new(environment).saveContext(saved); err != nil {
		t.Fatal(err)
	}
	return c
}

// isolate gives metroctl an empty home and kubeconfig.
func isolate(t *testing.T) {
	t.Setenv(contexts.HomeVariable, t.TempDir())
	t.Setenv("KUBECONFIG", filepath.Join(t.TempDir(), "config"))
}

func (c *cluster) address(n int) string { return fmt.Sprint(c.subnet, n) }

func (c *cluster) locked(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}

func (c *cluster) sign(public any, ips []net.IP, names ...string) []byte {
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "leaf"}, DNSNames: names, IPAddresses: ips, NotAfter: time.Now().Add(time.Hour)}
	return must(x509.CreateCertificate(cryptorand.Reader, template, c.ca.Certificate, public, c.ca.Key))
}

func (c *cluster) issue(ips []net.IP, names ...string) client.Credentials {
	key := must(ecdsa.GenerateKey(elliptic.P256(), cryptorand.Reader))
	return client.Credentials{Key: key, Certificate: must(x509.ParseCertificate(c.sign(key.Public(), ips, names...))), Authority: c.ca.Certificate}
}

// boot serves all three of a node's ports, whatever its roles.
func (c *cluster) boot(node *pb.Node, address string) {
	creds := c.issue([]net.IP{net.ParseIP(address)}, node.GetId(), "node.metropolis.local", "curator.metropolis.local")
	config := &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{creds.Certificate.Raw}, PrivateKey: creds.Key}},
		ClientAuth:   tls.RequireAndVerifyClientCert,
		ClientCAs:    x509.NewCertPool(),
	}
	config.ClientCAs.AddCert(c.ca.Certificate)
	serve := func(name string, port int, serve func(net.Listener) error, stop func()) {
		listener := must(net.Listen("tcp", ports.On(address, port)))
		var wg sync.WaitGroup
		wg.Go(func() { _ = serve(listener) })
		c.stop[node.GetName()+"/"+name] = func() { stop(); wg.Wait() }
		c.t.Cleanup(c.stop[node.GetName()+"/"+name])
	}
	for name, port := range map[string]int{"curator": ports.Curator, "node": ports.Management} {
		config := config.Clone()
		if port == ports.Curator {
			config.ClientAuth = tls.VerifyClientCertIfGiven
		}
		server := grpc.NewServer(grpc.Creds(credentials.NewTLS(config)))
		pb.RegisterEnrolmentServer(server, founder{cluster: c})
		(&services{cluster: c, self: node, address: address}).register(server)
		serve(name, port, server.Serve, server.Stop)
	}
	api := c.apiServer(config.Clone())
	serve("apiserver", ports.APIServer, func(l net.Listener) error { return api.ServeTLS(l, "", "") }, func() { _ = api.Close() })
}

func (c *cluster) refuse(code codes.Code, reason string) {
	c.locked(func() { c.refusals = append(c.refusals, status.Error(code, reason)) })
}

// nextRefusal needs the lock.
func (c *cluster) nextRefusal() (err error) {
	if len(c.refusals) > 0 {
		err, c.refusals = c.refusals[0], c.refusals[1:]
	}
	return err
}

func (c *cluster) kill(name string) {
	for _, service := range []string{"curator", "node", "apiserver"} {
		c.stop[name+"/"+service]()
	}
}

// follow does what the leader and the node would do about the node's roles.
func (c *cluster) follow(node *pb.Node) {
	node.Seat = nil
	if holds(node, consensusMember) {
		node.Seat = &pb.Seat{Learner: c.stuck[node.GetName()]}
	}
	if !c.stuck[node.GetName()] && !dead(node) {
		node.Status.Running = rolesOf(node.GetRoles()).proto()
	}
}

type result struct {
	t              *testing.T
	line           string
	stdout, stderr string
}

func metroctl(t *testing.T, wantStatus int, args ...string) result {
	t.Helper()
	var stdout, stderr bytes.Buffer
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	status := run(ctx, args, strings.NewReader(""), &stdout, &stderr)
	r := result{t, strings.Join(args, " "), stdout.String(), stderr.String()}
	if status != wantStatus || strings.Contains(r.stderr, "rpc error") || strings.Contains(r.stdout+r.stderr, "\x1b") {
		t.Fatalf("metroctl %s: status %d, want %d and plain text\nstdout: %s\nstderr: %s", r.line, status, wantStatus, r.stdout, r.stderr)
	}
	return r
}

func succeeds(t *testing.T, line string, more ...string) result {
	t.Helper()
	return metroctl(t, 0, append(strings.Fields(line), more...)...)
}

func fails(t *testing.T, line string, more ...string) result {
	t.Helper()
	return metroctl(t, 1, append(strings.Fields(line), more...)...)
}

// prints checks all of stdout, but for its spacing.
func (r result) prints(want string) result {
	r.t.Helper()
	if strings.Join(strings.Fields(r.stdout), " ") != strings.Join(strings.Fields(want), " ") {
		r.t.Errorf("metroctl %s printed\n%s\nwant\n%s", r.line, r.stdout, want)
	}
	return r
}

func (r result) says(parts ...string) result {
	r.t.Helper()
	for _, part := range parts {
		if !strings.Contains(r.stderr, part) {
			r.t.Errorf("metroctl %s: stderr lacks %q:\n%s", r.line, part, r.stderr)
		}
	}
	return r
}

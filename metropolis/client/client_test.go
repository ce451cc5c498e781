package client_test

import (
	"crypto/hmac"
	"crypto/sha256"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

func connect(t *testing.T, ca *client.Credentials, endpoints ...string) *client.Client {
	c := must(client.New(issue(ca), endpoints...))
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func wantAnswerFrom(t *testing.T, c *client.Client, s *server) {
	t.Helper()
	nodes, err := c.Nodes(t.Context(), "filter")
	if err != nil || len(nodes) != 1 || nodes[0].GetId() != s.address || nodes[0].GetName() != "filter" {
		t.Fatalf("got %v, %v; want an answer from %s", nodes, err, s.address)
	}
}

func TestCallsFollowTheLiveCurator(t *testing.T) {
	ca := issue(nil)
	first, second, third := startCurator(t, &ca), startCurator(t, &ca), startCurator(t, &ca)
	second.cutOff.Store(true)
	third.cutOff.Store(true)
	silent := listen(t).Addr().String()
	c := connect(t, &ca, silent, first.address, second.address, third.address)
	wantAnswerFrom(t, c, first)

	first.frozen.Store(true)
	second.cutOff.Store(false)
	wantAnswerFrom(t, c, second)

	second.stop()
	third.cutOff.Store(false)
	wantAnswerFrom(t, c, third)

	fourth := startCurator(t, &ca)
	if err := c.SetEndpoints(fourth.address); err != nil {
		t.Fatal(err)
	}
	wantAnswerFrom(t, c, fourth)
}

func TestNoCuratorNamesEachFault(t *testing.T) {
	ca, otherCA := issue(nil), issue(nil)
	cutOff, foreign, dead := startCurator(t, &ca), startCurator(t, &otherCA), listen(t)
	cutOff.cutOff.Store(true)
	if err := dead.Close(); err != nil {
		t.Fatal(err)
	}
	_, err := connect(t, &ca, cutOff.address, foreign.address, dead.Addr().String()).Nodes(t.Context(), "")
	if status.Code(err) != codes.Unavailable {
		t.Fatalf("got %v, want Unavailable", err)
	}
	for _, want := range []string{
		cutOff.address + " has no quorum",
		foreign.address + " belongs to another cluster",
		dead.Addr().String() + " refuses connections",
	} {
		if !strings.Contains(err.Error(), want) {
			t.Errorf("%q lacks %q", err, want)
		}
	}
}

func TestNoCallGoesToAnEarlierEpoch(t *testing.T) {
	ca := issue(nil)
	old, rebuilt := startCurator(t, &ca), startCurator(t, &ca)
	old.epoch.Store(1)
	rebuilt.epoch.Store(7)
	rebuilt.frozen.Store(true)
	c := connect(t, &ca, old.address, rebuilt.address)
	wantAnswerFrom(t, c, old)

	old.frozen.Store(true)
	rebuilt.frozen.Store(false)
	wantAnswerFrom(t, c, rebuilt)

	old.frozen.Store(false)
	rebuilt.stop()
	told := connect(t, &ca, old.address)
	told.RequireEpoch(c.Epoch())
	for _, c := range []*client.Client{c, told} {
		_, err := c.Nodes(t.Context(), "")
		if want := old.address + " is from before the cluster was restored"; status.Code(err) != codes.Unavailable || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestNewChecksEndpoints(t *testing.T) {
	ca := issue(nil)
	for endpoint, valid := range map[string]bool{
		"127.0.0.1": true, "127.0.0.1:1": true, "::1": true, "[::1]:1": true, "localhost": true,
		"": false, ":1": false, "localhost:0": false, "localhost:65536": false, "https://localhost": false, "a b": false,
	} {
		c, err := client.New(issue(&ca), endpoint)
		if (err == nil) != valid {
			t.Errorf("%q: got %v, want valid=%v", endpoint, err, valid)
		}
		if err == nil {
			_ = c.Close()
		}
	}
}

func TestDialNodeVerifiesIdentity(t *testing.T) {
	ca, otherCA := issue(nil), issue(nil)
	ours := new(server).start(t, issue(&ca, "metropolis-01", "node.metropolis.local"))
	theirs := new(server).start(t, issue(&otherCA, "metropolis-01", "node.metropolis.local"))
	for _, c := range []struct {
		name, address, id string
		accepted          bool
	}{
		{"its own ID", ours.address, "metropolis-01", true},
		{"any node", ours.address, "", true},
		{"another ID", ours.address, "metropolis-02", false},
		{"another cluster", theirs.address, "", false},
	} {
		node := must(client.DialNode(issue(&ca), c.address, c.id))
		if _, err := node.GetStatus(t.Context(), &pb.GetStatusRequest{}); (err == nil) != c.accepted {
			t.Errorf("%s: got %v, want accepted=%v", c.name, err, c.accepted)
		}
		_ = node.Close()
	}
}

func TestClaim(t *testing.T) {
	ca, otherCA := issue(nil), issue(nil)
	owner, foreignOwner := issue(&ca), issue(&otherCA)
	for name, c := range map[string]struct {
		secret            string
		holder, certified client.Credentials
		want              string
	}{
		"genuine":       {"secret", owner, owner, ""},
		"another proof": {"other", owner, owner, "bootstrap secret"},
		"another key":   {"secret", owner, issue(&ca), "another key"},
		"another CA":    {"secret", foreignOwner, foreignOwner, "not from the cluster's CA"},
	} {
		t.Run(name, func(t *testing.T) {
			var calls atomic.Int32
			booting := &server{claim: func() (*pb.ClaimClusterResponse, error) {
				if calls.Add(1) == 1 {
					return nil, status.Error(codes.Unavailable, "booting")
				}
				mac := hmac.New(sha256.New, []byte(c.secret))
				mac.Write(ca.Certificate.Raw)
				return &pb.ClaimClusterResponse{Authority: ca.Certificate.Raw, Proof: mac.Sum(nil), OwnerCertificate: c.certified.Certificate.Raw}, nil
			}}
			booting.start(t, issue(&ca, "curator.metropolis.local"))

			creds, err := client.Claim(t.Context(), booting.address, c.holder.Key, []byte("secret"))
			if c.want != "" {
				if err == nil || !strings.Contains(err.Error(), c.want) {
					t.Fatalf("got %v, want an error about %q", err, c.want)
				}
			} else if err != nil || !creds.Authority.Equal(ca.Certificate) || !creds.Certificate.Equal(owner.Certificate) {
				t.Fatalf("got %v, want the owner's credentials", err)
			}
		})
	}
}

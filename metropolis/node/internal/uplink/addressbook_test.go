package uplink

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/trust/identity"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

func id(n int) string { return fmt.Sprintf("metropolis-%032x", n) }

// list puts member n at the n-th address.
func list(epoch uint64, revision int64, addresses ...string) *pb.Backends {
	backends := &pb.Backends{Position: &pb.Position{Epoch: epoch, Revision: revision}}
	for n, address := range addresses {
		backends.Members = append(backends.Members, &pb.Backend{NodeId: id(n), Address: address, Curator: true})
	}
	return backends
}

func wantAddresses(t *testing.T, book *storedv1.AddressBook, want string) {
	t.Helper()
	backends, err := corrected(book)
	var addresses []string
	for _, member := range backends.GetMembers() {
		addresses = append(addresses, member.GetAddress())
	}
	if got := strings.Join(addresses, " "); got != want || err != nil {
		t.Fatalf("got %q, %v; want %q", got, err, want)
	}
}

func TestTheLatestListWins(t *testing.T) {
	book := withBackends(&storedv1.AddressBook{}, list(2, 10, "10.0.0.1"))
	wantAddresses(t, withBackends(book, list(2, 9, "10.0.0.2")), "10.0.0.1")
	wantAddresses(t, withBackends(book, list(1, 99, "10.0.0.2")), "10.0.0.1")
	wantAddresses(t, withBackends(book, list(2, 11, "10.0.0.2")), "10.0.0.2")
	wantAddresses(t, withBackends(book, list(3, 1, "10.0.0.2")), "10.0.0.2")
}

func TestCorrectionLastsWhileTheListIsStale(t *testing.T) {
	original := withBackends(&storedv1.AddressBook{}, list(1, 1, "10.0.0.1", "10.0.0.2"))
	before := proto.CloneOf(original)
	book := withMove(original, id(1), netip.MustParseAddr("10.0.9.2"))
	wantAddresses(t, book, "10.0.0.1 10.0.9.2")
	if !proto.Equal(original, before) {
		t.Error("a published book was changed in place")
	}
	if withMove(book, id(1), netip.MustParseAddr("10.0.9.2")) != book || withMove(book, id(7), netip.MustParseAddr("10.0.9.7")) != book {
		t.Error("no news made a new book")
	}
	if back := withMove(book, id(1), netip.MustParseAddr("10.0.0.2")); len(back.GetMoves()) != 0 {
		t.Errorf("moving back leaves %v", back.GetMoves())
	}

	book = withBackends(book, list(1, 2, "10.0.0.1", "10.0.0.2"))
	wantAddresses(t, book, "10.0.0.1 10.0.9.2")
	wantAddresses(t, withBackends(book, list(1, 3, "10.0.0.1", "10.0.5.2")), "10.0.0.1 10.0.5.2")
	if left := withBackends(book, list(1, 3, "10.0.0.1")); len(left.GetMoves()) != 0 {
		t.Errorf("a former member leaves %v", left.GetMoves())
	}
}

func TestMalformedMembersAreDropped(t *testing.T) {
	backends := list(1, 1, "10.0.0.1", "nowhere", "", "10.0.0.4")
	backends.Members[3].NodeId = "localhost\n10.0.0.9 other"
	kept, err := corrected(&storedv1.AddressBook{Backends: backends})
	if err == nil || !strings.Contains(err.Error(), "nowhere") {
		t.Errorf("the error is %v", err)
	}
	if got, want := string(hosts(kept)), "127.0.0.1 localhost\n::1 localhost\n10.0.0.1 "+id(0)+"\n"; got != want {
		t.Errorf("the hosts file is %q, want %q", got, want)
	}
}

func TestSeedsServeOnlyWithoutAList(t *testing.T) {
	seeds, backends := []string{"10.0.7.1"}, list(1, 1, "10.0.0.1", "10.0.0.2")
	backends.Members[0].Curator = false
	if got := curators(backends, seeds); len(got) != 1 || got[0].Address != "10.0.0.2:7835" {
		t.Errorf("with a list: %v", got)
	}
	if got := curators(nil, seeds); len(got) != 2 || got[0].Address != "10.0.7.1:7835" || got[1].Address != "127.0.0.1:7835" {
		t.Errorf("without one: %v", got)
	}
}

func TestWhoIsBelievedAboutAddresses(t *testing.T) {
	node, curator := identity.Caller{Kind: identity.Node, ID: id(0)}, identity.Caller{Kind: identity.Curator, ID: id(0)}
	owner := identity.Caller{Kind: identity.User}
	const unchanged = "10.0.0.1 10.0.0.2"
	for name, test := range map[string]struct {
		caller   identity.Caller
		moves    map[string]string
		backends *pb.Backends
		code     codes.Code
		want     string
	}{
		"a node about itself":   {node, map[string]string{id(0): "10.0.9.1"}, nil, codes.OK, "10.0.9.1 10.0.0.2"},
		"a node about another":  {node, map[string]string{id(0): "10.0.9.1", id(1): "10.0.9.2"}, nil, codes.PermissionDenied, unchanged},
		"a node with a list":    {node, nil, list(1, 2, "10.0.9.1"), codes.PermissionDenied, unchanged},
		"a curator with a list": {curator, nil, list(1, 2, "10.0.9.1"), codes.OK, "10.0.9.1"},
		"the owner about all":   {owner, map[string]string{id(0): "10.0.9.1", id(1): "10.0.9.2"}, nil, codes.OK, "10.0.9.1 10.0.9.2"},
		"the owner with a typo": {owner, map[string]string{id(0): "10.0.9.1", id(1): "10.0.9"}, nil, codes.InvalidArgument, unchanged},
	} {
		t.Run(name, func(t *testing.T) {
			var u Uplink
			u.book.Set(&storedv1.AddressBook{Backends: list(1, 1, "10.0.0.1", "10.0.0.2")})
			if err := u.UpdateAddresses(test.caller, &pb.UpdateAddressesRequest{Addresses: test.moves, Backends: test.backends}); status.Code(err) != test.code {
				t.Errorf("got %v, want %v", err, test.code)
			}
			wantAddresses(t, u.book.Get(), test.want)
		})
	}
}

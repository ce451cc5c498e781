package uplink

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/trust/identity"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// An address book is the curators' list of members, and corrections to it.
//
// Members that have moved cannot record that without a quorum, nor form one without knowing where
// the others are. So a node can be told directly. A correction lasts for as long as the list still
// has the address that it corrects: the first list after a quorum returns is as stale as before.

// withBackends returns the book with a new list, unless it has a later one.
func withBackends(book *storedv1.AddressBook, backends *pb.Backends) *storedv1.AddressBook {
	heard, known := backends.GetPosition(), book.GetBackends().GetPosition()
	if cmp.Or(cmp.Compare(heard.GetEpoch(), known.GetEpoch()), cmp.Compare(heard.GetRevision(), known.GetRevision())) < 0 {
		return book
	}
	next := &storedv1.AddressBook{Backends: backends, Moves: map[string]*storedv1.AddressBook_Move{}}
	for _, member := range backends.GetMembers() {
		if move := book.GetMoves()[member.GetNodeId()]; move != nil && move.GetFrom() == member.GetAddress() {
			next.Moves[member.GetNodeId()] = move
		}
	}
	return next
}

// withMove returns the book with node id at address. It is the same book if that is no news, or if
// the node is no member.
func withMove(book *storedv1.AddressBook, id string, address netip.Addr) *storedv1.AddressBook {
	for _, member := range book.GetBackends().GetMembers() {
		if member.GetNodeId() != id || addressOf(book, member) == address.String() {
			continue
		}
		next := proto.CloneOf(book)
		delete(next.Moves, id)
		if member.GetAddress() != address.String() {
			proto.Merge(next, &storedv1.AddressBook{
				Moves: map[string]*storedv1.AddressBook_Move{id: {From: member.GetAddress(), To: address.String()}},
			})
		}
		return next
	}
	return book
}

func addressOf(book *storedv1.AddressBook, member *pb.Backend) string {
	return cmp.Or(book.GetMoves()[member.GetNodeId()].GetTo(), member.GetAddress())
}

// corrected returns the list with its corrections. It leaves out malformed members, and names them.
func corrected(book *storedv1.AddressBook) (*pb.Backends, error) {
	backends := &pb.Backends{Position: book.GetBackends().GetPosition()}
	var dropped []error
	for _, member := range book.GetBackends().GetMembers() {
		member = proto.CloneOf(member)
		member.Address = addressOf(book, member)
		if _, err := netip.ParseAddr(member.GetAddress()); err != nil || !identity.IsNodeID(member.GetNodeId()) {
			dropped = append(dropped, fmt.Errorf("member %q at %q", member.GetNodeId(), member.GetAddress()))
			continue
		}
		backends.Members = append(backends.Members, member)
	}
	return backends, errors.Join(dropped...)
}

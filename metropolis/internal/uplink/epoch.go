package uplink

import (
	"errors"
	"fmt"

	"metropolis.local/metropolis/internal/storage"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// Refound saves what the only member of a new epoch would have heard, had there been a curator to ask.
func Refound(watched *pb.WatchNodeResponse, users *storedv1.Users) error {
	node := watched.GetNode()
	self := &pb.Backend{NodeId: node.GetId(), Name: node.GetName(), Address: node.GetStatus().GetExternalAddress(), Curator: true}
	return errors.Join(
		storage.Save(assignmentFile, lasting(&storedv1.Assignment{Watched: watched})),
		storage.Save(addressBookFile, &storedv1.AddressBook{Backends: &pb.Backends{Position: watched.GetPosition(), Members: []*pb.Backend{self}}}),
		storage.Save(usersFile, users),
	)
}

// checkEpoch refuses a curator from before the cluster was last rebuilt.
func (u *Uplink) checkEpoch(heard *pb.Position) error {
	known := max(u.book.Get().GetBackends().GetPosition().GetEpoch(), u.Assignment.Get().GetWatched().GetPosition().GetEpoch())
	if heard.GetEpoch() < known {
		return fmt.Errorf("the curator is from epoch %d, and this node has seen epoch %d", heard.GetEpoch(), known)
	}
	return nil
}

// withLaterEpoch returns the book with another member's list, if the cluster has been rebuilt
// since the book's. Within an epoch, only curators are believed.
func withLaterEpoch(book *storedv1.AddressBook, backends *pb.Backends) *storedv1.AddressBook {
	if backends.GetPosition().GetEpoch() <= max(1, book.GetBackends().GetPosition().GetEpoch()) {
		return book
	}
	return withBackends(book, backends)
}

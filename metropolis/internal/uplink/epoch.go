package uplink

import (
	"fmt"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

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

package uplink

import (
	"context"
	"maps"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/trust/access"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

const usersFile = storage.StateDir + "/users"

func (u *Uplink) loadUsers(log *zap.Logger) error {
	var saved storedv1.Users
	err := storage.LoadReplaceable(usersFile, &saved, log)
	if len(saved.GetUsers()) > 0 {
		u.Users.Set(saved.GetUsers())
	}
	return err
}

// watchUsers saves the users before it publishes them, so a key that was seen to be refused stays
// refused after a power cut. A full disk must not keep a revoked key alive until then.
func (u *Uplink) watchUsers(ctx context.Context) error {
	stream, err := u.Curator.WatchUsers(ctx, &pb.WatchUsersRequest{})
	if err != nil {
		return err
	}
	users := access.Users{} // each stream begins with the whole list
	for {
		heard, err := stream.Recv()
		if err != nil {
			return err
		}
		if err := u.checkEpoch(heard.GetPosition()); err != nil {
			return err
		}
		users = maps.Clone(users)
		for _, id := range heard.GetRemoved() {
			delete(users, id)
		}
		for _, user := range heard.GetChanged() {
			users[user.GetKeyId()] = user
		}
		err = storage.Save(usersFile, &storedv1.Users{Users: users})
		u.Users.Set(users)
		if err != nil {
			return err // The next run tries to save them again.
		}
		supervisor.Healthy(ctx)
	}
}

// Authorize judges a call to this node. What another node may say is checked in the call itself.
func (u *Uplink) Authorize(_ context.Context, caller identity.Caller, need pb.Permission) error {
	switch users, known := u.Users.Lookup(); {
	case caller.Kind != identity.User:
		return nil
	case known:
		return users.Check(caller, need)
	default:
		// The caller may have been revoked, and logs name pods, users and addresses.
		return status.Error(codes.Unavailable, "this node has no list of users, and admits none until it reaches a curator; its console says why it cannot")
	}
}

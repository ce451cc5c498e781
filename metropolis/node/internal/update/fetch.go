package update

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"

	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

// fetch gets a bundle from any member that has it. It asks in a random order, to spread the load.
func (u *Updater) fetch(ctx context.Context, id string) error {
	if _, err := os.Stat(u.Bundles.Path(id)); err == nil {
		return nil
	}
	members := u.Uplink.Backends.Get().GetMembers()
	failures := []error{errors.New("no member gave it the bundle")}
	for _, i := range rand.Perm(len(members)) {
		err := u.fetchFrom(ctx, members[i], id)
		if err == nil {
			return nil
		}
		failures = append(failures, fmt.Errorf("from %s: %s", members[i].GetName(), status.Convert(err).Message()))
	}
	return errors.Join(failures...)
}

func (u *Updater) fetchFrom(ctx context.Context, member *pb.Backend, id string) error {
	conn, err := rpc.Dial(ports.On(member.GetAddress(), ports.Curator), u.Credentials.ClientTLS(identity.CuratorName))
	if err != nil {
		return err
	}
	defer conn.Close()
	stream, err := pb.NewCuratorClient(conn).FetchBundle(ctx, &pb.FetchBundleRequest{BundleId: id})
	if err != nil {
		return err
	}
	return u.Bundles.Add(id, rpc.DataReader(nil, stream.Recv))
}

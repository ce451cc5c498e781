package consensus

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.uber.org/zap"
)

// withPair runs two members on the data in the working directory, and gives use a client of the second.
func withPair(t *testing.T, use func(*clientv3.Client)) {
	t.Helper()
	var members []*embed.Etcd
	for _, name := range []string{"a", "b"} {
		settings := offline(name, name, zap.NewNop())
		settings.ListenPeerUrls = []url.URL{{Scheme: "unix", Host: name + ":0"}}
		settings.AdvertisePeerUrls, settings.InitialCluster = settings.ListenPeerUrls, "a=unix://a:0,b=unix://b:0"
		settings.TickMs, settings.ElectionMs = 100, 1000
		member, err := embed.StartEtcd(settings)
		check(t, err)
		defer member.Close()
		members = append(members, member)
	}
	<-members[1].Server.ReadyNotify()
	client := v3client.New(members[1].Server)
	defer client.Close()
	use(client)
}

func TestAFollowerMayHaveAppliedMoreThanItLogged(t *testing.T) {
	t.Chdir(t.TempDir()) // A peer's socket is named by its host.
	const writes = 5
	count := func(client *clientv3.Client) error {
		got, err := client.Get(context.Background(), "/written/", clientv3.WithPrefix())
		if err == nil && got.Count != writes {
			err = fmt.Errorf("%d of %d writes are left", got.Count, writes)
		}
		return err
	}
	withPair(t, func(*clientv3.Client) {})
	check(t, os.CopyFS("short", os.DirFS(datadir.ToWALDir("b"))))
	withPair(t, func(client *clientv3.Client) {
		for i := range writes {
			_, err := client.Put(t.Context(), fmt.Sprint("/written/", i), "")
			check(t, err)
		}
	})
	succeed(t, os.RemoveAll(datadir.ToWALDir("b")), os.Rename("short", datadir.ToWALDir("b")))

	check(t, inspect("b"))
	copied := filepath.Join(t.TempDir(), "copy")
	check(t, CopyData("b", copied))
	check(t, replay(t.Context(), copied, zap.NewNop(), count))
	withPair(t, func(client *clientv3.Client) { check(t, count(client)) })
}

package pki

import (
	"context"
	"net/url"
	"os"
	"sync"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func startEtcd(t *testing.T) *clientv3.Client {
	dir := must(os.MkdirTemp("", "etcd")) // The path of t.TempDir can be too long for a socket.
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	config := embed.NewConfig()
	config.Dir, config.UnsafeNoFsync, config.ZapLoggerBuilder = dir, true, embed.NewZapLoggerBuilder(zap.NewNop())
	config.ListenClientUrls, config.ListenPeerUrls = nil, []url.URL{{Scheme: "unix", Path: dir + "/peer.sock"}}
	etcd := must(embed.StartEtcd(config))
	t.Cleanup(etcd.Close)
	<-etcd.Server.ReadyNotify()
	client := v3client.New(etcd.Server)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// inStep holds each reader until all have read, so that all of them find etcd empty.
type inStep struct {
	clientv3.KV
	readers sync.WaitGroup
}

func (kv *inStep) Get(ctx context.Context, key string, options ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	defer kv.readers.Wait()
	defer kv.readers.Done()
	return kv.KV.Get(ctx, key, options...)
}

func TestRacingCallersGetOnePKI(t *testing.T) {
	etcd := startEtcd(t)
	var got [8]*Kubernetes
	racing := &inStep{KV: etcd}
	racing.readers.Add(len(got))
	var calls sync.WaitGroup
	for i := range got {
		calls.Go(func() { got[i] = must(EnsureKubernetes(t.Context(), racing)) })
	}
	calls.Wait()
	later := must(EnsureKubernetes(t.Context(), etcd))
	for i, k := range got {
		if !proto.Equal(k.Authorities(), later.Authorities()) || !proto.Equal(k.ControllerKeys(), later.ControllerKeys()) {
			t.Errorf("caller %d has a PKI of its own", i)
		}
	}
}

func TestDamagedPKIIsNotReplaced(t *testing.T) {
	etcd := startEtcd(t)
	for _, damaged := range []string{"", "junk"} {
		must(etcd.Put(t.Context(), kubernetesKey, damaged))
		_, err := EnsureKubernetes(t.Context(), etcd)
		if after := must(etcd.Get(t.Context(), kubernetesKey)).Kvs[0].Value; err == nil || string(after) != damaged {
			t.Errorf("%q: got %v, and etcd holds %d bytes", damaged, err, len(after))
		}
	}
}

package curator

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// lateWatcher holds back each watch until it is released, as a stalled connection would.
type lateWatcher struct {
	clientv3.Watcher
	released chan struct{}
}

func (w lateWatcher) Watch(ctx context.Context, key string, options ...clientv3.OpOption) clientv3.WatchChan {
	select {
	case <-w.released:
	case <-ctx.Done():
	}
	return w.Watcher.Watch(ctx, key, options...)
}

func TestWatchesSurviveCompaction(t *testing.T) {
	c := newCluster(t)
	stays, goes := c.enrol("stays", ""), c.enrol("goes", "")
	etcd := c.first.client
	late := lateWatcher{etcd.Watcher, make(chan struct{})}
	s := newStore(&clientv3.Client{KV: etcd.KV, Watcher: late})
	tree, _ := c.supervise("cache", s.follow)
	views := read(s, func(*records) []*nodeView { return []*nodeView{s.nodes[stays.id], s.nodes[goes.id]} })

	subscribed := false
	for change := range s.roster.watch(c.ctx) {
		if subscribed {
			if len(change.changed) != 1 || change.changed[0].GetNodeId() != stays.id || !slices.Equal(change.removed, []string{goes.id}) {
				t.Errorf("want just what was missed, got %v and the removal of %v", change.changed, change.removed)
			}
			break
		}
		subscribed = true
		check(t, stays.change("+kw"))
		check(t, goes.delete())
		check(t, errorOf(etcd.Compact(c.ctx, must(etcd.Put(c.ctx, "/elsewhere", "")).Header.Revision)))
		close(late.released)
	}
	check(t, s.sync(c.ctx))
	if got := views[0].Get().GetNode().GetRoles(); !proto.Equal(got, roles("kw")) || views[1].exists.Err() == nil {
		t.Errorf("the views are stale: the roles are {%v}, and the deleted node's end is %v", got, views[1].exists.Err())
	}
	if cause := tree.Snapshot()[0].LastError; !strings.Contains(cause, "compacted") {
		t.Errorf("the cache met no compaction: its last error is %q", cause)
	}
}

// lateReader counts reads, and holds back their answers until it is released.
type lateReader struct {
	clientv3.KV
	read, released chan struct{}
}

func (r lateReader) Get(ctx context.Context, key string, options ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	got, err := r.KV.Get(ctx, key, options...)
	r.read <- struct{}{}
	<-r.released
	return got, err
}

func TestCallersShareOnlyAReadThatBeganAfterThem(t *testing.T) {
	const crowd = 50
	c := newCluster(t)
	etcd := c.first.client
	late := lateReader{etcd.KV, make(chan struct{}, crowd+1), make(chan struct{})}
	s := newStore(&clientv3.Client{KV: late})
	var callers sync.WaitGroup
	callers.Go(func() { must(s.revisionAfter(c.ctx, time.Now())) })
	<-late.read

	written := must(etcd.Put(c.ctx, changedKey, "")).Header.Revision
	acknowledged := time.Now()
	for range crowd {
		callers.Go(func() {
			if got := must(s.revisionAfter(c.ctx, acknowledged)); got < written {
				t.Errorf("got revision %d, after a write at %d", got, written)
			}
		})
	}
	close(late.released)
	callers.Wait()
	if len(late.read) != 1 {
		t.Errorf("%d callers made %d reads, want 1", crowd, len(late.read))
	}
}

func TestCuratorStartsAndServesOverQuota(t *testing.T) {
	c := newCluster(t)
	n := c.enrol("worker", "kw")
	before := must(c.first.curator().GetKubernetesKeys(c.ctx, &pb.GetKubernetesKeysRequest{}))
	c.first.stopCurator()
	check(t, errorOf(c.first.etcd.Server.Alarm(c.ctx, &etcdserverpb.AlarmRequest{
		Action: etcdserverpb.AlarmRequest_ACTIVATE, Alarm: etcdserverpb.AlarmType_NOSPACE, MemberID: c.first.memberID(),
	})))
	refused(t, etcdError(errorOf(c.first.client.Put(c.ctx, "/elsewhere", ""))), codes.ResourceExhausted, "quota")
	clear(c.conns)
	c.first.startCurator()

	if !c.serving() || c.seats() != "first" {
		t.Error("the curator does not serve")
	}
	n.wantRoles("kw")
	check(t, n.heartbeat())
	check(t, n.register(nil))
	next(t, must(n.curator().WatchNode(c.ctx, &pb.WatchNodeRequest{})))
	check(t, errorOf(n.issue(pb.KubernetesIdentity_KUBERNETES_IDENTITY_KUBELET_CLIENT)))
	check(t, errorOf(c.manage().IssueKubernetesCredential(c.ctx, &pb.IssueKubernetesCredentialRequest{PublicKey: n.publicKey})))
	if after, err := c.first.curator().GetKubernetesKeys(c.ctx, &pb.GetKubernetesKeysRequest{}); !proto.Equal(before, after) {
		t.Errorf("the keys are not those from before the restart: %v", err)
	}
	refused(t, n.change("-kw"), codes.ResourceExhausted, "quota")
}

func TestFoundingAgainChangesNothing(t *testing.T) {
	c := newCluster(t)
	check(t, Found(c.ctx, c.first.client, &storedv1.Founding{Cluster: &storedv1.Cluster{}, Node: &pb.Node{Id: c.first.id}}))
	c.first.wantRoles("cm kc")
}

func TestRecordsOfANewerRelease(t *testing.T) {
	c := newCluster(t)
	etcd := c.first.client
	check(t, errorOf(etcd.Put(c.ctx, recordsPrefix+"novelties/one", "not protobuf")))
	check(t, errorOf(newStore(etcd).load(c.ctx)))
	check(t, errorOf(etcd.Put(c.ctx, clusterKey, string(must(proto.Marshal(&storedv1.Cluster{Format: format + 1}))))))
	refused(t, errorOf(newStore(etcd).load(c.ctx)), codes.Unknown, "newer release")
}

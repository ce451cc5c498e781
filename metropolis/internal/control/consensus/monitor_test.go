package consensus

import (
	"context"
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	pb "metropolis.local/proto/metropolis/v1"
)

const monitoredQuota = 16 << 20

// startMonitored starts a lone member, and returns a monitor of it.
func startMonitored(t *testing.T) (monitor *Monitor, etcd *embed.Etcd, stop func()) {
	dir, err := os.MkdirTemp("", "etcd") // The path of t.TempDir can be too long for a socket.
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	socket := func(name string) []url.URL { return []url.URL{{Scheme: "unix", Path: filepath.Join(dir, name)}} }
	config := embed.NewConfig()
	config.Dir, config.QuotaBackendBytes = filepath.Join(dir, "data"), monitoredQuota
	config.ZapLoggerBuilder, config.EnableGRPCGateway = embed.NewZapLoggerBuilder(zap.NewNop()), false
	config.ListenClientUrls, config.AdvertiseClientUrls = socket("client"), socket("client")
	config.ListenPeerUrls, config.AdvertisePeerUrls = socket("peer"), socket("peer")
	config.InitialCluster = config.InitialClusterFromName(config.Name)
	etcd, err = embed.StartEtcd(config)
	if err != nil {
		t.Fatal(err)
	}
	stop = sync.OnceFunc(etcd.Close)
	t.Cleanup(stop)
	<-etcd.Server.ReadyNotify()
	return &Monitor{Endpoint: config.ListenClientUrls[0].String()}, etcd, stop
}

func TestMonitorReadsEtcd(t *testing.T) {
	monitor, etcd, stop := startMonitored(t)
	read := func() *pb.EtcdVitals {
		vitals, err := monitor.Read(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		return vitals
	}
	if v := read(); !v.GetInQuorum() || v.GetQuotaBytes() != monitoredQuota || v.GetUsedBytes() == 0 || v.GetSizeBytes() < v.GetUsedBytes() || v.GetAlarms() != nil {
		t.Errorf("a sound member: %v", v)
	}
	if h, err := readSyncs(t.Context(), monitor.Endpoint); err != nil || h.total == 0 || len(h.slower) != 14 || h.slower[512*time.Millisecond] > h.slower[time.Millisecond] {
		t.Errorf("its syncs: %v, %v", h, err)
	}

	for _, alarm := range []*pb.EtcdVitals_Alarm{{MemberId: uint64(etcd.Server.MemberID()), Kind: "NOSPACE"}, {Kind: "CORRUPT"}} {
		set := func(action etcdserverpb.AlarmRequest_AlarmAction) {
			kind := etcdserverpb.AlarmType(etcdserverpb.AlarmType_value[alarm.GetKind()])
			if _, err := etcd.Server.Alarm(t.Context(), &etcdserverpb.AlarmRequest{Action: action, MemberID: alarm.GetMemberId(), Alarm: kind}); err != nil {
				t.Fatal(err)
			}
		}
		set(etcdserverpb.AlarmRequest_ACTIVATE)
		if v := read(); !v.GetInQuorum() || len(v.GetAlarms()) != 1 || !proto.Equal(v.GetAlarms()[0], alarm) {
			t.Errorf("with the alarm %v: %v", alarm, v)
		}
		set(etcdserverpb.AlarmRequest_DEACTIVATE)
	}

	stop()
	if v := read(); v.GetAnswers() || v.GetInQuorum() {
		t.Errorf("a stopped member: %v", v)
	}
}

func TestMonitorRemembers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var monitor Monitor
		var silent atomic.Bool
		var fast, slow atomic.Uint64
		pulse := func(context.Context) error {
			if silent.Load() {
				return errors.New("no answer")
			}
			return nil
		}
		syncs := func(context.Context) (histogram, error) {
			return histogram{fast.Load() + slow.Load(), map[time.Duration]uint64{time.Millisecond: fast.Load() + slow.Load(), time.Second: slow.Load()}}, nil
		}
		pass := func(d time.Duration) {
			time.Sleep(d)
			synctest.Wait()
		}
		mute := func(d time.Duration) {
			silent.Store(true)
			pass(d)
			silent.Store(false)
			pass(pulseInterval)
		}
		want := func(when string, count uint64, median, tenth time.Duration) {
			t.Helper()
			if s := monitor.syncs.Get(); s.GetCount() != count || s.GetMedian().AsDuration() != median || s.GetSlowestTenth().AsDuration() != tenth {
				t.Errorf("%s: %v", when, s)
			}
		}

		silent.Store(true)
		slow.Store(1000)
		ctx, cancel := context.WithCancel(t.Context())
		var running sync.WaitGroup
		running.Go(func() { monitor.watch(ctx, pulse, syncs) })
		defer running.Wait()
		defer cancel()

		mute(time.Minute)
		mute(2 * time.Second)
		if stall := monitor.stall.Get(); stall != nil {
			t.Errorf("a slow start or a short pause counts as a stall: %v", stall)
		}
		mute(10 * time.Second)
		if stall := monitor.stall.Get(); stall.GetLength().AsDuration() != 11*time.Second || !stall.GetEnded().AsTime().Equal(time.Now()) {
			t.Errorf("after 10 s of silence: %v", stall)
		}

		want("what came before the first sample", 0, 0, 0)
		fast.Add(90)
		slow.Add(10)
		pass(syncInterval)
		want("a slow tenth", 100, time.Millisecond, time.Second)
		slow.Add(80)
		pass(syncInterval)
		want("a slow half", 180, time.Second, time.Second)
		pass(syncSpan)
		fast.Add(5)
		pass(syncInterval)
		want("once they have left the window", 5, time.Millisecond, time.Millisecond)
		slow.Store(3)
		pass(syncInterval)
		want("after a restart", 0, 0, 0)
	})
}

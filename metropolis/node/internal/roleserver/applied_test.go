package roleserver

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"metropolis.local/metropolis/client/verdict"
	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/node/internal/uplink"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// pretendKubelet behaves as its one extra flag says.
func pretendKubelet(flag string) supervisor.Service {
	return func(ctx context.Context) error {
		switch flag {
		case "--crash":
			supervisor.Healthy(ctx)
			time.Sleep(time.Second)
			return errors.New("it crashed")
		case "--hang":
			<-ctx.Done()
			return ctx.Err()
		}
		return supervisor.Wait(ctx)
	}
}

func TestANodeReportsOnlySettingsThatRunAsApplied(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, tree := &Roleserver{Uplink: &uplink.Uplink{}}, supervisor.New(logtree.New())
		var starts atomic.Int32
		roleserver := func(ctx context.Context) error {
			worker := startRole(ctx, "worker", &r.Uplink.Assignment, desiredWorker, config.ReadByWorker, func(ctx context.Context, key config.Key) error {
				settings := followSettings(ctx, &r.Uplink.Assignment, config.ReadByWorker, keyed(desiredWorker, key))
				supervisor.Start(ctx, "kubelet", config.Reading(settings, config.ReadByWorker, func(ctx context.Context, s *pb.ClusterSettings) error {
					return pretendKubelet(s.GetExtraArgs().GetKubelet()[0])(ctx)
				}))
				starts.Add(1)
				return supervisor.Wait(ctx)
			})
			return supervisor.While(&r.Uplink.Assignment, generation, func(ctx context.Context, n uint64) error { return r.reportApplied(ctx, n, worker) })(ctx)
		}
		steps := []struct {
			kubelet, apiserver, failure string
		}{
			{"--good", "--a", ""},
			{"--good", "--b", ""},
			{"--crash", "--b", "roleserver.worker.kubelet keeps failing: it crashed"},
			{"--hang", "--b", "roleserver.worker.kubelet is not up after"},
			{"--good", "--b", ""},
		}
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		go func() {
			_ = tree.Run(ctx, func(ctx context.Context) error {
				supervisor.Start(ctx, "roleserver", roleserver)
				return supervisor.Wait(ctx)
			})
		}()
		for i, step := range steps {
			s := config.Default()
			s.ExtraArgs = &pb.ClusterSettings_ExtraArgs{Kubelet: []string{step.kubelet}, Apiserver: []string{step.apiserver}}
			node := &pb.Node{Roles: &pb.Roles{KubernetesWorker: &pb.Roles_KubernetesWorker{}}}
			r.Uplink.Assignment.Set(&storedv1.Assignment{Watched: &pb.WatchNodeResponse{Node: node, Settings: s, SettingsGeneration: uint64(i)}})
			time.Sleep(2 * verdict.StartTimeout)
			got := r.Applied.Get()
			if got.GetGeneration() != uint64(i) || got.GetRunning() != (step.failure == "") || !strings.HasPrefix(got.GetFailure(), step.failure) || starts.Load() != 1 {
				t.Errorf("after %+v the node reports %v, and has started the role %d times", step, got, starts.Load())
			}
		}
	})
}

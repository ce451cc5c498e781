package consensus

import (
	"context"
	"errors"
	"regexp"
	"strconv"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// monitorTimeout bounds each question to etcd. It outlasts an election.
	monitorTimeout = 4 * time.Second
	// A member is asked for a sign of life every pulseInterval, and has stalled if it gave none for minStall.
	pulseInterval = time.Second
	minStall      = 5 * time.Second
)

// Monitor measures this node's member from outside, so it also speaks for one that is down or stalled.
type Monitor struct {
	// Endpoint is the member's client socket.
	Endpoint string

	stall event.Value[*pb.EtcdVitals_Stall]
	syncs event.Value[*pb.EtcdVitals_Syncs]
}

// Run is the service that keeps the member's recent past, for Read. Nothing that befalls the member
// is a failure of its own.
func (m *Monitor) Run(ctx context.Context) error {
	client, err := m.dial()
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	defer m.stall.Set(nil)
	defer m.syncs.Set(nil)
	supervisor.Healthy(ctx)
	m.watch(ctx,
		func(ctx context.Context) error { _, err := client.Status(ctx, m.Endpoint); return err },
		func(ctx context.Context) (histogram, error) { return readSyncs(ctx, m.Endpoint) })
	return ctx.Err()
}

func (m *Monitor) watch(ctx context.Context, pulse func(context.Context) error, syncs func(context.Context) (histogram, error)) {
	var answered time.Time
	var window syncWindow
	for tick := time.Tick(pulseInterval); ; {
		attempt, cancel := context.WithTimeout(ctx, monitorTimeout)
		if pulse(attempt) == nil {
			if silence := time.Since(answered); !answered.IsZero() && silence >= minStall {
				m.stall.Set(&pb.EtcdVitals_Stall{Length: durationpb.New(silence), Ended: timestamppb.Now()})
			}
			answered = time.Now()
			if window.due() {
				if counts, err := syncs(attempt); err == nil {
					m.syncs.Set(window.add(counts))
				}
			}
		}
		cancel()
		select {
		case <-tick:
		case <-ctx.Done():
			return
		}
	}
}

// Read asks the member how it is. It needs no quorum and no write.
func (m *Monitor) Read(ctx context.Context) (*pb.EtcdVitals, error) {
	client, err := m.dial()
	if err != nil {
		return nil, err
	}
	defer func() { _ = client.Close() }()

	vitals := &pb.EtcdVitals{}
	asking, cancel := context.WithTimeout(ctx, monitorTimeout)
	defer cancel()
	if status, err := client.Status(asking, m.Endpoint); err == nil {
		vitals = &pb.EtcdVitals{
			Answers:    true,
			InQuorum:   !status.IsLearner && inQuorum(ctx, client),
			Learner:    status.IsLearner,
			RaftIndex:  status.RaftIndex,
			SizeBytes:  status.DbSize,
			UsedBytes:  status.DbSizeInUse,
			QuotaBytes: status.DbSizeQuota,
			Alarms:     parseAlarms(status.Errors),
		}
	}
	if dir, err := Data(); err == nil && !vitals.GetInQuorum() {
		vitals.LogPosition = readLogPosition(ctx, dir)
	}
	vitals.LastStall, vitals.Syncs, vitals.MaxQuotaBytes = m.stall.Get(), m.syncs.Get(), MaxQuota()
	return vitals, nil
}

func (m *Monitor) dial() (*clientv3.Client, error) {
	return clientv3.New(clientv3.Config{Endpoints: []string{m.Endpoint}, Logger: zap.NewNop()})
}

// inQuorum makes a linearizable read. A corruption alarm refuses it only once a majority has confirmed it.
func inQuorum(ctx context.Context, client *clientv3.Client) bool {
	ctx, cancel := context.WithTimeout(ctx, monitorTimeout)
	defer cancel()
	_, err := client.Get(ctx, "/", clientv3.WithCountOnly())
	return err == nil || errors.Is(err, rpctypes.ErrCorrupt)
}

var alarmText = regexp.MustCompile(`(?:memberID:\s*(\d+)\s+)?alarm:\s*(\w+)`)

// parseAlarms reads alarms from a status, where they are text. The call that lists them needs a quorum.
func parseAlarms(texts []string) (alarms []*pb.EtcdVitals_Alarm) {
	for _, text := range texts {
		if match := alarmText.FindStringSubmatch(text); match != nil {
			id, _ := strconv.ParseUint(match[1], 10, 64) // Zero if no member is named.
			alarms = append(alarms, &pb.EtcdVitals_Alarm{MemberId: id, Kind: match[2]})
		}
	}
	return alarms
}

package curator

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// upkeepPoll paces upkeep, since etcd has no event for its size or its alarms.
	upkeepPoll = time.Second
	// crowdedHistory is how much history a database keeps while it is near its quota.
	crowdedHistory = time.Minute
	// worthwhileBytes is the least that a database far from its quota is paused for.
	worthwhileBytes = 100 << 20
	// restFactor is how much longer than a defragmentation the time until the next one is.
	restFactor = 10
)

// Levers are what upkeep needs of whoever runs the member's etcd.
type Levers struct {
	// MaxQuota is the largest for which the member has room, or zero if that is not known.
	MaxQuota int64
	// RaiseQuota has etcd restart with a larger quota, and returns at once.
	RaiseQuota func(bytes int64)
	// MakeRoom frees what it can for a copy of so many bytes.
	MakeRoom func(ctx context.Context, bytes int64) error
	// Condemn has etcd stop, since its data cannot be trusted, and returns at once.
	Condemn func(why string)
}

// upkeep is each curator's care for the member beside it. It stores nothing and follows no leader,
// because it is needed most when etcd takes no writes.
type upkeep struct {
	// asked is the most that an operator has asked for.
	asked event.Value[*pb.RepairEtcdRequest]
	// progress is what other members and operators are told.
	progress event.Value[progress]
	// copying is shared by backups. A defragmentation would stall etcd until the slowest had ended.
	copying sync.RWMutex

	// maxQuota is that of the Levers.
	maxQuota int64

	// The rest belongs to the service, and outlasts its failures.
	compactedAt, restUntil time.Time
}

type progress struct {
	busy                  bool
	reclaimed             int64
	obstacle, fingerprint string
}

func (u *upkeep) update(change func(*progress)) {
	u.progress.Update(func(p progress) progress { change(&p); return p })
}

// chore is the most pressing thing to do for a member's database.
type chore int

const (
	noChore chore = iota
	grow
	reclaim // compact, then defragment
	defragment
	compact
)

func (u *upkeep) nextChore(self *pb.MemberUpkeep, now time.Time) chore {
	size, quota, asked := self.GetSizeBytes(), self.GetQuotaBytes(), u.asked.Get()
	free, rested := size-self.GetUsedBytes(), !now.Before(u.restUntil)
	// etcd learns of free pages only as it writes, so a full one is not asked how many it has.
	overflowing := self.GetWriteBlock() == pb.WriteBlock_WRITE_BLOCK_FULL && !hasRoom(self)
	switch {
	case asked.GetQuotaBytes() > quota:
		return grow
	case rested && (asked.GetRevision() > self.GetReclaimedRevision() || overflowing && self.GetRevision() > self.GetReclaimedRevision()):
		return reclaim
	case overflowing:
		return noChore
	case config.Crowded(self.GetUsedBytes(), quota) && now.Sub(u.compactedAt) >= crowdedHistory:
		return compact
	case rested && (config.Crowded(size, quota) && free >= quota/10 || free >= max(size/2, worthwhileBytes)):
		return defragment
	}
	return noChore
}

func hasRoom(member *pb.MemberUpkeep) bool {
	return config.HasRoom(member.GetSizeBytes(), member.GetQuotaBytes())
}

// keepUp returns the service that looks after this member's database, and etcd's alarms.
func (s *server) keepUp(levers *Levers) func(context.Context, struct{}) error {
	return func(ctx context.Context, _ struct{}) error {
		supervisor.Healthy(ctx)
		for {
			asked := s.upkeep.asked.Changed()
			obstacle, err := s.upkeepRound(ctx, levers)
			if err != nil {
				obstacle = err.Error()
			}
			s.upkeep.update(func(p *progress) { p.obstacle = obstacle })
			if err != nil {
				return err
			}
			supervisor.Note(ctx, obstacle)
			select {
			case <-asked:
				s.upkeep.restUntil = time.Time{}
			case <-time.After(upkeepPoll + rand.N(upkeepPoll)): // The jitter parts members that want the same turn.
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
}

// upkeepRound does at most one chore, and says what stands in the way of more.
func (s *server) upkeepRound(ctx context.Context, levers *Levers) (obstacle string, err error) {
	self, err := s.describeMember(ctx)
	if err != nil {
		return "", err
	}
	if self.GetWriteBlock() == pb.WriteBlock_WRITE_BLOCK_CORRUPT {
		return s.answerCorruption(ctx, self, levers)
	}
	s.upkeep.update(func(p *progress) { p.fingerprint = "" })
	full := self.GetWriteBlock() == pb.WriteBlock_WRITE_BLOCK_FULL

	chore := s.upkeep.nextChore(self, time.Now())
	switch {
	case chore == compact:
		return "", s.compact(ctx, self.GetRevision())
	case chore == noChore && full:
		return s.answerFullness(ctx, self)
	case chore == noChore:
		return "", nil
	}
	if !s.upkeep.copying.TryLock() {
		return "waiting for a backup to finish", nil
	}
	defer s.upkeep.copying.Unlock()
	defer s.upkeep.update(func(p *progress) { p.busy = false })
	if obstacle := s.takeTurn(ctx, chore != defragment); obstacle != "" {
		return obstacle, nil
	}
	if chore == grow {
		return "", s.grow(ctx, levers)
	}
	if err := levers.MakeRoom(ctx, self.GetUsedBytes()); err != nil {
		return "", err
	}
	if chore == reclaim {
		return "", s.reclaim(ctx, self)
	}
	return "", s.defragment(ctx, self)
}

// takeTurn says why this member may not pause its etcd now. It marks itself busy before it looks
// at the others, so of two that try at once, at least one sees the other. Only urgent work goes
// ahead while a member is off, when a pause may stall the whole cluster.
func (s *server) takeTurn(ctx context.Context, urgent bool) (obstacle string) {
	s.upkeep.update(func(p *progress) { p.busy = true })
	others := s.surveyOthers(ctx)
	if i := slices.IndexFunc(others, func(m *pb.MemberUpkeep) bool { return m.GetBusy() || m.GetOff() && !urgent }); i >= 0 {
		return "waiting for " + others[i].GetName()
	}
	return ""
}

func (s *server) compact(ctx context.Context, revision int64) error {
	s.upkeep.compactedAt = time.Now()
	if _, err := s.etcd.Compact(ctx, revision, clientv3.WithCompactPhysical()); err != nil && !errors.Is(err, rpctypes.ErrCompacted) {
		return fmt.Errorf("compact etcd: %w", err)
	}
	return nil
}

func (s *server) defragment(ctx context.Context, self *pb.MemberUpkeep) error {
	supervisor.Note(ctx, "defragmenting")
	began := time.Now()
	_, err := s.etcd.Defragment(ctx, s.etcd.Endpoints()[0])
	took := time.Since(began)
	s.upkeep.restUntil = time.Now().Add(restFactor * took)
	if err != nil {
		return fmt.Errorf("defragment etcd: %w", err)
	}
	supervisor.Log(ctx).Info("defragmented", zap.Int64("bytes-before", self.GetSizeBytes()), zap.Duration("took", took))
	if self.GetWriteBlock() == pb.WriteBlock_WRITE_BLOCK_UNSPECIFIED {
		s.recordUpkeep(ctx, s.nodeID, fmt.Sprintf("its etcd was defragmented, which paused it for %v", took.Round(time.Millisecond)))
	}
	return nil
}

func (s *server) reclaim(ctx context.Context, self *pb.MemberUpkeep) error {
	if err := s.compact(ctx, self.GetRevision()); err != nil {
		return err
	}
	if err := s.defragment(ctx, self); err != nil {
		return err
	}
	s.upkeep.update(func(p *progress) { p.reclaimed = self.GetRevision() })
	return nil
}

func (s *server) recordUpkeep(ctx context.Context, nodeID, message string) {
	s.recordEvent(ctx, &pb.Event{Kind: pb.EventKind_EVENT_KIND_UPKEEP, NodeId: nodeID, Message: message})
}

// grow returns once etcd is back, so that the turn lasts until then.
func (s *server) grow(ctx context.Context, levers *Levers) error {
	quota := s.upkeep.asked.Get().GetQuotaBytes()
	supervisor.Log(ctx).Info("restarting etcd with a larger quota", zap.Int64("bytes", quota))
	supervisor.Note(ctx, "restarting etcd")
	levers.RaiseQuota(quota)
	for tick := time.Tick(memberPoll); ; {
		if self, err := s.describeMember(ctx); err == nil && self.GetQuotaBytes() >= quota {
			return nil
		}
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

package curator

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	adviceFull    = "etcd has reached its quota, and takes no more writes: run `metroctl cluster repair`"
	adviceCorrupt = "etcd's members hold different data, so it takes no writes: see `metroctl cluster repair`"
)

// writeBlock reads the alarms from a member's status. Listing them would cost a round of raft.
func writeBlock(raft *clientv3.StatusResponse) pb.WriteBlock {
	switch alarms := strings.Join(raft.Errors, " "); {
	case strings.Contains(alarms, etcdserverpb.AlarmType_CORRUPT.String()):
		return pb.WriteBlock_WRITE_BLOCK_CORRUPT
	case strings.Contains(alarms, etcdserverpb.AlarmType_NOSPACE.String()):
		return pb.WriteBlock_WRITE_BLOCK_FULL
	}
	return pb.WriteBlock_WRITE_BLOCK_UNSPECIFIED
}

// answerFullness lets writes resume once every member that runs has room. One that is off raises
// the alarm again if it returns with none.
func (s *server) answerFullness(ctx context.Context, self *pb.MemberUpkeep) (obstacle string, err error) {
	if !hasRoom(self) {
		return adviceFull, nil
	}
	for _, other := range s.surveyOthers(ctx) {
		if !other.GetOff() && !hasRoom(other) {
			return "waiting for " + other.GetName() + " to have room", nil
		}
	}
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	alarms, err := s.alarms(ctx, etcdserverpb.AlarmType_NOSPACE)
	if err != nil {
		return "", err
	}
	return "", s.disarm(ctx, alarms...)
}

// answerCorruption acts on etcd's comparison of its members' data. An alarm names a member that
// differs from a majority, or none if there is no majority. It stops the writes of all of them, and
// is cleared once that member has been removed, or all agree.
func (s *server) answerCorruption(ctx context.Context, self *pb.MemberUpkeep, levers *Levers) (obstacle string, err error) {
	if self.GetFingerprint() == "" {
		return adviceCorrupt, s.takeFingerprint(ctx)
	}
	others := s.surveyOthers(ctx)
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	alarms, err := s.alarms(ctx, etcdserverpb.AlarmType_CORRUPT)
	if err != nil {
		return "", err
	}
	seats, err := s.listSeats(ctx)
	if err != nil {
		return "", err
	}
	holders := map[uint64]string{}
	for id, seat := range seats {
		holders[seat.GetMemberId()] = id
	}
	disagrees := func(m *pb.MemberUpkeep) bool { return m.GetFingerprint() != self.GetFingerprint() }
	for _, alarm := range alarms {
		holder := holders[alarm.MemberID]
		// A member that is off, on its way out or a learner cannot give up its seat itself.
		acts := slices.ContainsFunc(others, func(m *pb.MemberUpkeep) bool { return m.GetNodeId() == holder && !m.GetOff() })
		switch {
		case holder == s.nodeID:
			levers.Condemn("it differs from that of the other members")
		case holder != "" && !acts:
			err = s.unseat(ctx, holder, alarm.MemberID)
		case holder == "" && (alarm.MemberID != 0 || !slices.ContainsFunc(others, disagrees)):
			err = s.disarm(ctx, alarm)
		}
		if err != nil {
			return "", err
		}
	}
	return adviceCorrupt, nil
}

// takeFingerprint reads the whole database. Once is enough, since nothing can change it meanwhile.
func (s *server) takeFingerprint(ctx context.Context) error {
	hash, err := s.etcd.HashKV(ctx, s.etcd.Endpoints()[0], 0)
	if err != nil {
		return fmt.Errorf("hash etcd's data: %w", err)
	}
	s.upkeep.update(func(p *progress) {
		p.fingerprint = fmt.Sprintf("%d-%d-%08x", hash.CompactRevision, hash.HashRevision, hash.Hash)
	})
	return nil
}

func (s *server) alarms(ctx context.Context, kind etcdserverpb.AlarmType) ([]*etcdserverpb.AlarmMember, error) {
	list, err := s.etcd.AlarmList(ctx)
	if err != nil {
		return nil, fmt.Errorf("list etcd's alarms: %w", err)
	}
	return slices.DeleteFunc(list.Alarms, func(a *etcdserverpb.AlarmMember) bool { return a.Alarm != kind }), nil
}

func (s *server) disarm(ctx context.Context, alarms ...*etcdserverpb.AlarmMember) error {
	var cleared []*etcdserverpb.AlarmMember // Another member may be quicker.
	for _, alarm := range alarms {
		result, err := s.etcd.AlarmDisarm(ctx, (*clientv3.AlarmMember)(alarm))
		if err != nil {
			return fmt.Errorf("clear etcd's alarm: %w", err)
		}
		cleared = append(cleared, result.Alarms...)
	}
	// The leader may have changes to record. If this fails, another alarm is left, and clearing that wakes it.
	if s.store.wake(ctx) == nil && len(cleared) > 0 {
		news := fmt.Sprintf("etcd takes writes again: its %v alarm is cleared", cleared[0].Alarm)
		supervisor.Log(ctx).Info(news)
		s.recordUpkeep(ctx, s.nodeID, news)
	}
	return nil
}

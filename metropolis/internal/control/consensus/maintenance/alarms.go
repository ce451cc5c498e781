package maintenance

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// WriteBlock reads the alarms from a member's status. Listing them would cost a round of raft.
func WriteBlock(raft *clientv3.StatusResponse) pb.WriteBlock {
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
func (m *Maintainer) answerFullness(ctx context.Context, self *pb.MemberUpkeep) (obstacle string, err error) {
	if !hasRoom(self) {
		return store.AdviceFull, nil
	}
	for _, other := range m.surveyOthers(ctx) {
		if !other.GetOff() && !hasRoom(other) {
			return "waiting for " + other.GetName() + " to have room", nil
		}
	}
	ctx, cancel := context.WithTimeout(ctx, store.EtcdTimeout)
	defer cancel()
	alarms, err := m.alarms(ctx, etcdserverpb.AlarmType_NOSPACE)
	if err != nil {
		return "", err
	}
	return "", m.disarm(ctx, alarms...)
}

// answerCorruption acts on etcd's comparison of its members' data. An alarm names a member that
// differs from a majority, or none if there is no majority. It stops the writes of all of them, and
// is cleared once that member has been removed, or all agree.
func (m *Maintainer) answerCorruption(ctx context.Context, self *pb.MemberUpkeep) (obstacle string, err error) {
	if self.GetFingerprint() == "" {
		return store.AdviceCorrupt, m.takeFingerprint(ctx)
	}
	others := m.surveyOthers(ctx)
	ctx, cancel := context.WithTimeout(ctx, store.EtcdTimeout)
	defer cancel()
	alarms, err := m.alarms(ctx, etcdserverpb.AlarmType_CORRUPT)
	if err != nil {
		return "", err
	}
	members, err := m.membership.List(ctx)
	if err != nil {
		return "", err
	}
	holders := map[uint64]string{}
	for id, member := range members {
		holders[member.GetMemberId()] = id
	}
	disagrees := func(other *pb.MemberUpkeep) bool { return other.GetFingerprint() != self.GetFingerprint() }
	for _, alarm := range alarms {
		holder := holders[alarm.MemberID]
		// A member that is off, on its way out or a learner cannot leave etcd by itself.
		acts := slices.ContainsFunc(others, func(other *pb.MemberUpkeep) bool { return other.GetNodeId() == holder && !other.GetOff() })
		switch {
		case holder == m.nodeID:
			m.hooks.MarkCorrupt("it differs from that of the other members")
		case holder != "" && !acts:
			err = m.membership.RemoveDamaged(ctx, holder, alarm.MemberID)
		case holder == "" && (alarm.MemberID != 0 || !slices.ContainsFunc(others, disagrees)):
			err = m.disarm(ctx, alarm)
		}
		if err != nil {
			return "", err
		}
	}
	return store.AdviceCorrupt, nil
}

// takeFingerprint reads the whole database. Once is enough, since nothing can change it meanwhile.
func (m *Maintainer) takeFingerprint(ctx context.Context) error {
	hash, err := m.etcd.HashKV(ctx, m.etcd.Endpoints()[0], 0)
	if err != nil {
		return fmt.Errorf("hash etcd's data: %w", err)
	}
	m.update(func(p *progress) {
		p.fingerprint = fmt.Sprintf("%d-%d-%08x", hash.CompactRevision, hash.HashRevision, hash.Hash)
	})
	return nil
}

func (m *Maintainer) alarms(ctx context.Context, kind etcdserverpb.AlarmType) ([]*etcdserverpb.AlarmMember, error) {
	list, err := m.etcd.AlarmList(ctx)
	if err != nil {
		return nil, fmt.Errorf("list etcd's alarms: %w", err)
	}
	return slices.DeleteFunc(list.Alarms, func(a *etcdserverpb.AlarmMember) bool { return a.Alarm != kind }), nil
}

func (m *Maintainer) disarm(ctx context.Context, alarms ...*etcdserverpb.AlarmMember) error {
	var cleared []*etcdserverpb.AlarmMember // Another member may be quicker.
	for _, alarm := range alarms {
		result, err := m.etcd.AlarmDisarm(ctx, (*clientv3.AlarmMember)(alarm))
		if err != nil {
			return fmt.Errorf("clear etcd's alarm: %w", err)
		}
		cleared = append(cleared, result.Alarms...)
	}
	// The leader may have changes to record. If this fails, another alarm is left, and clearing that wakes it.
	if m.store.Wake(ctx) == nil && len(cleared) > 0 {
		news := fmt.Sprintf("etcd takes writes again: its %v alarm is cleared", cleared[0].Alarm)
		supervisor.Log(ctx).Info(news)
		m.store.RecordUpkeep(ctx, m.nodeID, news)
	}
	return nil
}

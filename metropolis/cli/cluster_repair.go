package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/spf13/cobra"

	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/internal/config"
	pb "metropolis.local/proto/metropolis/v1"
)

func newClusterRepairCommand(env *environment) *cobra.Command {
	var quotaText string
	cmd := &cobra.Command{
		Use: "repair", Short: "Make room in etcd, and let writes resume if it is full", Args: arguments(0, 0),
		Long: "It drops etcd's history and defragments its members, one at a time. No object is deleted.\n" +
			"If what remains takes 80% of etcd.quota, that setting is doubled, as far as the members' disks allow.\nIt cannot be lowered again.",
		RunE: env.withSession(rolloutTimeout, func(ctx context.Context, s *session, _ []string) (err error) {
			var quota int64
			if quotaText != "" {
				if quota, err = config.ParseQuota(quotaText); err != nil {
					return fmt.Errorf("--quota: %w", err)
				}
			}
			return s.repair(ctx, quota)
		}),
	}
	cmd.Flags().StringVar(&quotaText, "quota", "", "set etcd.quota to this `size`, such as 8Gi, instead of doubling it")
	return cmd
}

func (s *session) repair(ctx context.Context, chosen int64) error {
	asking, cancel := s.env.limit(ctx, queryTimeout)
	defer cancel()
	cluster, err := s.cluster(asking)
	if err != nil {
		return err
	}
	setting := cluster.GetSettings().GetEtcd().GetQuotaBytes()
	if chosen != 0 && chosen < setting {
		return fmt.Errorf("--quota: etcd.quota is %s, and may only grow", mebibytes(setting))
	}
	members, err := s.awaitUpkeep(ctx, "the members to answer", func(*pb.MemberUpkeep) bool { return true })
	if err != nil {
		return err
	}
	if smallest := smallestMember(members); chosen > max(setting, roomOf(smallest)) {
		return fmt.Errorf("--quota: the state partition of %s has room for at most %s", smallest.GetName(), mebibytes(roomOf(smallest)))
	}
	if members, err = s.askForRepair(ctx, &pb.RepairEtcdRequest{Revision: most(members, (*pb.MemberUpkeep).GetRevision)}); err != nil {
		return err
	}

	size := most(members, (*pb.MemberUpkeep).GetSizeBytes)
	quota, running, err := planQuota(members, setting, chosen)
	if err != nil {
		return err
	}
	// A full etcd cannot store its own new setting, and a rollout waits for a member that is off. So
	// the members are told directly first.
	if slices.ContainsFunc(members, isBlocked) || quota > setting && slices.ContainsFunc(members, (*pb.MemberUpkeep).GetOff) {
		if _, err := s.askForRepair(ctx, &pb.RepairEtcdRequest{QuotaBytes: running}); err != nil {
			return err
		}
		if _, err := s.awaitUpkeep(ctx, "writes to resume", func(m *pb.MemberUpkeep) bool { return !isBlocked(m) }); err != nil {
			return err
		}
	}
	if quota > setting {
		s.env.notef("etcd holds %s of live data, so etcd.quota grows from %s to %s. Update your cluster file.", mebibytes(size), mebibytes(setting), mebibytes(quota))
		if err := s.storeQuota(ctx, quota); err != nil {
			return err
		}
	}
	if members, err = s.awaitUpkeep(ctx, "the members to settle", func(m *pb.MemberUpkeep) bool { return !isBlocked(m) }); err != nil {
		return err
	}
	if smallest := smallestMember(members); config.Crowded(size, roomOf(smallest)) {
		s.env.warnf("etcd holds %s of live data, and the state partition of %s has room for a quota of only %s: delete objects now, and run this again",
			mebibytes(size), smallest.GetName(), mebibytes(roomOf(smallest)))
	}
	return s.showUpkeep(members)
}

// planQuota returns what etcd.quota is to be, and the quota that the members are to run with now. Once
// the setting has reached what a partition allows, that is the last headroom, for deleting objects.
func planQuota(members []*pb.MemberUpkeep, setting, chosen int64) (quota, running int64, err error) {
	size, smallest := most(members, (*pb.MemberUpkeep).GetSizeBytes), smallestMember(members)
	room := roomOf(smallest)
	quota = cmp.Or(chosen, min(config.QuotaFor(size, setting), max(setting, room)))
	switch running = min(quota, room); {
	case !config.Crowded(size, running):
		return quota, running, nil
	case quota < room:
		return 0, 0, fmt.Errorf("etcd holds %s of live data, too much for a quota of %s: allow more with --quota, or delete objects", mebibytes(size), mebibytes(quota))
	}
	if running = max(config.WithHeadroom(room), smallest.GetQuotaBytes()); !config.HasRoom(size, running) {
		return 0, 0, fmt.Errorf("etcd holds %s of live data, and the state partition of %s has room for no more: "+
			"delete objects, which a full etcd allows, or restore a backup on a larger disk", mebibytes(size), smallest.GetName())
	}
	return quota, min(running, config.WithHeadroom(room)), nil
}

func smallestMember(members []*pb.MemberUpkeep) *pb.MemberUpkeep {
	return slices.MinFunc(members, func(a, b *pb.MemberUpkeep) int { return cmp.Compare(roomOf(a), roomOf(b)) })
}

// roomOf returns the largest quota that a member can take. One that is off does not say.
func roomOf(member *pb.MemberUpkeep) int64 { return cmp.Or(member.GetMaxQuotaBytes(), math.MaxInt64) }

// askForRepair returns the members once all that run have done as asked.
func (s *session) askForRepair(ctx context.Context, request *pb.RepairEtcdRequest) ([]*pb.MemberUpkeep, error) {
	if _, err := client.Call(ctx, s.api, s.api.RepairEtcd, request); err != nil {
		return nil, err
	}
	return s.awaitUpkeep(ctx, "the members to make room", func(m *pb.MemberUpkeep) bool {
		return m.GetReclaimedRevision() >= request.GetRevision() && m.GetQuotaBytes() >= request.GetQuotaBytes()
	})
}

// awaitUpkeep returns the members once each is off, or is at rest and passes ok.
func (s *session) awaitUpkeep(ctx context.Context, what string, ok func(*pb.MemberUpkeep) bool) (members []*pb.MemberUpkeep, err error) {
	err = s.api.Await(ctx, what, func(ctx context.Context) error {
		reply, err := s.api.GetUpkeep(ctx, &pb.GetUpkeepRequest{})
		members = reply.GetMembers()
		for _, m := range members {
			switch {
			case m.GetWriteBlock() == pb.WriteBlock_WRITE_BLOCK_CORRUPT:
				return errors.New(describeWriteBlock(m.GetWriteBlock()))
			case m.GetBusy():
				return notYetf("%s is busy", m.GetName())
			case !m.GetOff() && !ok(m):
				return notYetf("%s: %s", m.GetName(), cmp.Or(m.GetObstacle(), "it has yet to take its turn"))
			}
		}
		return err
	})
	return members, err
}

// storeQuota changes the setting, and waits for the nodes. Unlike awaitSettings it outwaits their
// failures: a service that could not write is still reported as failing until it has started again.
func (s *session) storeQuota(ctx context.Context, quota int64) error {
	return s.api.Await(ctx, "the nodes to take the new etcd.quota", func(ctx context.Context) error {
		cluster, err := s.api.GetCluster(ctx, &pb.GetClusterRequest{})
		switch settings := cluster.GetSettings(); {
		case err != nil:
			return err
		case settings.GetEtcd().GetQuotaBytes() < quota:
			settings.Etcd.QuotaBytes = quota
			_, err := s.api.UpdateSettings(ctx, &pb.UpdateSettingsRequest{Settings: settings, ExpectedGeneration: &cluster.SettingsGeneration})
			return cmp.Or[error](err, client.NotYet("it has just been stored"))
		case cluster.GetRollout().GetWaiting() != "":
			s.env.notef("The nodes will take the setting later: %s.", cluster.GetRollout().GetWaiting())
		case cluster.GetRollout() != nil:
			return client.NotYet(describeRollout(cluster.GetRollout()))
		}
		return nil
	})
}

func (s *session) showUpkeep(members []*pb.MemberUpkeep) error {
	rows := [][]string{{"MEMBER", "SIZE", "QUOTA"}}
	for _, m := range members {
		if m.GetOff() {
			s.env.warnf("%s is off, and will make room itself when it returns", m.GetName())
			continue
		}
		rows = append(rows, []string{m.GetName(), mebibytes(m.GetSizeBytes()), mebibytes(m.GetQuotaBytes())})
	}
	if err := s.env.show(messages(members), rows); err != nil {
		return err
	}
	return s.env.done("etcd takes writes.")
}

// describeWriteBlock says why etcd takes no writes, and what to do.
func describeWriteBlock(block pb.WriteBlock) string {
	if block == pb.WriteBlock_WRITE_BLOCK_FULL {
		return "etcd is full; run `metroctl cluster repair`"
	}
	return "etcd's members hold different data. If a majority agrees, the others are re-seeded in a moment; " +
		"if this lasts, choose the member to keep with `metroctl cluster recover NODE`"
}

func isBlocked(m *pb.MemberUpkeep) bool {
	return m.GetWriteBlock() != pb.WriteBlock_WRITE_BLOCK_UNSPECIFIED
}

func most(members []*pb.MemberUpkeep, of func(*pb.MemberUpkeep) int64) (n int64) {
	for _, m := range members {
		n = max(n, of(m))
	}
	return n
}

func mebibytes(size int64) string { return fmt.Sprintf("%.1f MiB", float64(size)/(1<<20)) }

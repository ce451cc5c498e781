package curator

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/trust/identity"
	pb "metropolis.local/proto/metropolis/v1"
)

func (s *server) GetUpkeep(ctx context.Context, _ *pb.GetUpkeepRequest) (*pb.GetUpkeepResponse, error) {
	members := s.surveyOthers(ctx)
	self, err := s.GetMemberUpkeep(ctx, nil)
	if err != nil {
		return nil, err
	}
	members = append(members, self.GetMember())
	slices.SortFunc(members, func(a, b *pb.MemberUpkeep) int { return cmp.Compare(a.GetName(), b.GetName()) })
	return &pb.GetUpkeepResponse{Members: members}, nil
}

func (s *server) GetMemberUpkeep(ctx context.Context, _ *pb.GetMemberUpkeepRequest) (*pb.GetMemberUpkeepResponse, error) {
	self, err := s.describeMember(ctx)
	if err != nil {
		return nil, etcdError(err)
	}
	return &pb.GetMemberUpkeepResponse{Member: self}, nil
}

func (s *server) RepairEtcd(ctx context.Context, request *pb.RepairEtcdRequest) (*pb.RepairEtcdResponse, error) {
	if request.GetQuotaBytes() != 0 {
		upkeep, err := s.GetUpkeep(ctx, nil)
		if err != nil {
			return nil, err
		}
		for _, member := range upkeep.GetMembers() {
			if limit := member.GetMaxQuotaBytes(); limit != 0 && request.GetQuotaBytes() > max(config.WithHeadroom(limit), member.GetQuotaBytes()) {
				return nil, errNoRoomForQuota(member.GetName(), limit)
			}
		}
	}
	relayed := &pb.RepairMemberRequest{Repair: request}
	if _, err := s.RepairMember(ctx, relayed); err != nil {
		return nil, err
	}
	for _, other := range s.askOthers(ctx, func(ctx context.Context, curator pb.CuratorClient) (*pb.MemberUpkeep, error) {
		_, err := curator.RepairMember(ctx, relayed)
		return &pb.MemberUpkeep{}, err
	}) {
		if other.GetBusy() {
			return nil, status.Errorf(codes.Unavailable, "%s does not answer", other.GetName())
		}
	}
	return &pb.RepairEtcdResponse{}, nil
}

func (s *server) RepairMember(ctx context.Context, request *pb.RepairMemberRequest) (*pb.RepairMemberResponse, error) {
	repair := request.GetRepair()
	if repair.GetQuotaBytes() != 0 {
		if err := config.CheckQuota(repair.GetQuotaBytes()); err != nil {
			return nil, status.Error(codes.InvalidArgument, err.Error())
		}
	}
	self, err := s.describeMember(ctx)
	if err != nil {
		return nil, etcdError(err)
	}
	if repair.GetRevision() > self.GetRevision() {
		return nil, status.Errorf(codes.InvalidArgument, "etcd has not reached revision %d", repair.GetRevision())
	}
	s.upkeep.asked.Update(func(asked *pb.RepairEtcdRequest) *pb.RepairEtcdRequest {
		return &pb.RepairEtcdRequest{
			Revision:   max(asked.GetRevision(), repair.GetRevision()),
			QuotaBytes: max(asked.GetQuotaBytes(), repair.GetQuotaBytes()),
		}
	})
	return &pb.RepairMemberResponse{}, nil
}

func (s *server) describeMember(ctx context.Context) (*pb.MemberUpkeep, error) {
	ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
	defer cancel()
	progress := s.upkeep.progress.Get() // First, so that the sizes are no older than the work reported.
	raft, err := s.raftStatus(ctx)
	if err != nil {
		return nil, fmt.Errorf("ask for etcd's status: %w", err)
	}
	return &pb.MemberUpkeep{
		NodeId:            s.nodeID,
		Name:              backendOf(s.store.backends.Get(), s.nodeID).GetName(),
		Busy:              progress.busy,
		SizeBytes:         raft.DbSize,
		UsedBytes:         raft.DbSizeInUse,
		QuotaBytes:        raft.DbSizeQuota,
		WriteBlock:        writeBlock(raft),
		Revision:          raft.Header.Revision,
		ReclaimedRevision: progress.reclaimed,
		Obstacle:          progress.obstacle,
		Fingerprint:       progress.fingerprint,
		MaxQuotaBytes:     s.upkeep.maxQuota,
	}, nil
}

func (s *server) surveyOthers(ctx context.Context) []*pb.MemberUpkeep {
	return s.askOthers(ctx, func(ctx context.Context, curator pb.CuratorClient) (*pb.MemberUpkeep, error) {
		reply, err := curator.GetMemberUpkeep(ctx, &pb.GetMemberUpkeepRequest{})
		return reply.GetMember(), err
	})
}

// askOthers makes a call to every other curator in use. One that fails it is described as off or busy.
func (s *server) askOthers(ctx context.Context, ask func(context.Context, pb.CuratorClient) (*pb.MemberUpkeep, error)) []*pb.MemberUpkeep {
	var others []*pb.MemberUpkeep
	var calls sync.WaitGroup
	for _, member := range s.store.backends.Get().GetMembers() {
		id, address := member.GetNodeId(), ports.On(member.GetAddress(), ports.Curator)
		if id == s.nodeID || !member.GetCurator() {
			continue
		}
		other := &pb.MemberUpkeep{NodeId: id, Name: member.GetName()}
		others = append(others, other)
		calls.Go(func() {
			err := s.call(ctx, address, identity.CuratorName, id, func(ctx context.Context, conn *grpc.ClientConn) error {
				reply, err := ask(ctx, pb.NewCuratorClient(conn))
				if err == nil {
					proto.Merge(other, reply)
				}
				return err
			})
			if err != nil {
				other.Off = s.isOff(ctx, id, address)
				other.Busy = !other.GetOff()
			}
		})
	}
	calls.Wait()
	return others
}

// isOff tells a member that is gone from one whose etcd is paused, which answers no call either.
func (s *server) isOff(ctx context.Context, id, address string) bool {
	conn, err := (&net.Dialer{Timeout: time.Second}).DialContext(ctx, "tcp", address)
	if err != nil {
		return true
	}
	_ = conn.Close()
	return s.health(id) == pb.Health_HEALTH_HEARTBEAT_TIMEOUT
}

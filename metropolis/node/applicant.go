package node

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/system/pid1"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/version"
	"metropolis.local/metropolis/node/internal/enrol"
	"metropolis.local/metropolis/node/internal/mgmt"
	pb "metropolis.local/proto/metropolis/v1"
)

// pinned holds while the node has a ticket, and so knows whose users to trust.
func pinned(a enrol.Applicant) (string, bool) { return a.ID, a.Credentials != nil }

// applicantMgmt shows the node's status and logs before it has enrolled.
func (n *node) applicantMgmt(ctx context.Context, id string) error {
	server := &mgmt.Server{
		Credentials:    n.enrolment.Applicant.Get().Credentials,
		Tree:           n.tree,
		Logs:           n.journal,
		Machine:        n.machine,
		ParametersFile: storage.ParametersFile,

		PreviousOutputFile: pid1.PreviousOutputFile,
		Authorize: func(_ context.Context, _ identity.Caller, need pb.Permission) error {
			if need != pb.Permission_PERMISSION_READ {
				return status.Error(codes.FailedPrecondition, "this node has not enrolled, and shows only its status and logs")
			}
			return nil
		},
		Status: func() *pb.GetStatusResponse {
			return &pb.GetStatusResponse{Node: &pb.Node{
				Id:     id,
				Name:   cmp.Or(n.machine.Name.Get(), id),
				State:  pb.NodeState_NODE_STATE_NEW,
				Status: &pb.NodeStatus{ExternalAddress: n.machine.Address.Get().Addr().String(), Version: version.String()},
			}}
		},
	}
	return server.Run(ctx)
}

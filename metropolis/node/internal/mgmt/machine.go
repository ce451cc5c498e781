package mgmt

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/network/netconfig"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/system/pid1"
	"metropolis.local/metropolis/internal/trust/access"
	"metropolis.local/metropolis/internal/trust/rpc"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	minTrial = 5 * time.Second
	maxTrial = 10 * time.Minute
)

func (m *management) GetConfig(context.Context, *pb.GetConfigRequest) (*pb.GetConfigResponse, error) {
	saved, err := m.savedParameters()
	if err != nil {
		return nil, err
	}
	text, err := config.RenderParameters(saved)
	return &pb.GetConfigResponse{Config: string(text)}, err
}

func (m *management) TryConfig(ctx context.Context, req *pb.TryConfigRequest) (*pb.TryConfigResponse, error) {
	desired, err := m.parseConfig(req.GetConfig())
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	patience := req.GetRevertAfter().AsDuration()
	if patience < minTrial || patience > maxTrial {
		return nil, status.Errorf(codes.InvalidArgument, "a trial must last from %s to %s", minTrial, maxTrial)
	}
	access.RecordNow(ctx) // The way to the curators may go with the old address.
	// A trial that begins late could replace its caller's next one.
	if err := ctx.Err(); err != nil {
		return nil, status.FromContextError(err).Err()
	}
	m.node.Machine.Network.Try(desired.GetNetwork(), patience, m.node.Logs.Logger("machine.network"))
	return &pb.TryConfigResponse{}, nil
}

func (m *management) KeepConfig(_ context.Context, req *pb.KeepConfigRequest) (*pb.KeepConfigResponse, error) {
	desired, err := m.parseConfig(req.GetConfig())
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	err = m.node.Machine.Network.Keep(desired.GetNetwork(), func(onTrial bool) error { return m.saveParameters(desired, onTrial) })
	switch {
	case errors.Is(err, netconfig.ErrNotApplied):
		return nil, status.Error(codes.Unavailable, err.Error())
	case errors.Is(err, netconfig.ErrNotOnTrial):
		return nil, status.Error(codes.Aborted, err.Error())
	case err != nil:
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	return &pb.KeepConfigResponse{}, nil
}

// saveParameters changes nothing without a trial, and then succeeds only if there is nothing to change.
func (m *management) saveParameters(desired *storedv1.Parameters, onTrial bool) error {
	saved, err := m.savedParameters()
	if err != nil {
		return err
	}
	if !slices.Equal(saved.GetKernelArgs(), desired.GetKernelArgs()) {
		if !onTrial {
			return netconfig.ErrNotOnTrial
		}
		if err := m.node.TryKernelArgs(desired.GetKernelArgs()); err != nil {
			return err
		}
	}
	if !onTrial {
		return nil
	}
	saved.Network, saved.KernelArgs = desired.GetNetwork(), desired.GetKernelArgs()
	if err := storage.Save(m.node.ParametersFile, saved); err != nil || m.node.ParametersSaved == nil {
		return err
	}
	return m.node.ParametersSaved()
}

func (m *management) savedParameters() (*storedv1.Parameters, error) {
	saved := &storedv1.Parameters{}
	return saved, storage.LoadReplaceable(m.node.ParametersFile, saved, m.node.Logs.Logger("machine"))
}

// parseConfig reads a parameters file that changes only the network and the kernel's arguments.
func (m *management) parseConfig(text string) (*storedv1.Parameters, error) {
	p, err := config.ParseParameters("the parameters", []byte(text))
	switch {
	case err != nil:
		return nil, err
	case p.GetEnrolment() != nil:
		return nil, errors.New("the node has enrolled, and takes no ticket; remove that key")
	case p.GetName() != "" && p.GetName() != m.node.Status().GetNode().GetName():
		return nil, errors.New("a node keeps the name that it enrolled with; remove that key")
	}
	for _, link := range p.GetNetwork().GetLinks() {
		for _, address := range link.GetAddresses() {
			if err := config.CheckNodeNetwork(m.node.Settings(), netip.MustParsePrefix(address)); err != nil {
				return nil, err
			}
		}
	}
	return p, nil
}

func (m *management) Shutdown(ctx context.Context, req *pb.ShutdownRequest) (*pb.ShutdownResponse, error) {
	action, known := powers()[req.GetAction()]
	if !known {
		return nil, status.Errorf(codes.InvalidArgument, "there is no shutdown action %d", req.GetAction())
	}
	// Only a reboot brings the node back as it was.
	if action != pid1.Reboot {
		if err := m.node.Authorize(ctx, rpc.CallerOf(ctx), pb.Permission_PERMISSION_ADMIN); err != nil {
			return nil, err
		}
	}
	err := m.node.Machine.CheckPower(action)
	if err == nil && !req.GetDryRun() {
		access.RecordNow(ctx) // The only curator may be this node's.
		err = m.node.Machine.GoDown(action)
	}
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	return &pb.ShutdownResponse{}, nil
}

func (m *management) shuttingDown() pb.ShutdownAction {
	for action, power := range powers() {
		if power == m.node.Machine.Going.Get() {
			return action
		}
	}
	return pb.ShutdownAction_SHUTDOWN_ACTION_UNSPECIFIED
}

func powers() map[pb.ShutdownAction]pid1.Power {
	return map[pb.ShutdownAction]pid1.Power{
		pb.ShutdownAction_SHUTDOWN_ACTION_REBOOT:    pid1.Reboot,
		pb.ShutdownAction_SHUTDOWN_ACTION_POWER_OFF: pid1.PowerOff,
		pb.ShutdownAction_SHUTDOWN_ACTION_RESET:     pid1.Reset,
	}
}

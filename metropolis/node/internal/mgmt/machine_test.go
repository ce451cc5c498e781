package mgmt

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"path/filepath"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/metropolis/internal/trust/pki"
	pb "metropolis.local/proto/metropolis/v1"
)

func named(name string) func() *pb.GetStatusResponse {
	return func() *pb.GetStatusResponse { return &pb.GetStatusResponse{Node: &pb.Node{Name: name}} }
}

func TestTryConfigRefuses(t *testing.T) {
	f := newFixture()
	f.Status, f.Settings = named("rack7"), config.Default
	f.start(t)
	try := func(text string, revertAfter time.Duration) error {
		_, err := f.management.TryConfig(t.Context(), &pb.TryConfigRequest{Config: text, RevertAfter: durationpb.New(revertAfter)})
		return err
	}
	wantError(t, try("name: rack8", time.Minute), codes.InvalidArgument, "keeps the name")
	wantError(t, try("netwrok: {}", time.Minute), codes.InvalidArgument, `did you mean "network"`)
	wantError(t, try("network: {links: [{name: eth0, addresses: [10.192.0.5/24]}]}", time.Minute), codes.InvalidArgument, "overlaps")
	wantError(t, try("name: rack7", time.Hour), codes.InvalidArgument, "a trial must last")
	if _, tried := f.Machine.Network.Config.Lookup(); tried {
		t.Error("a refused network was applied")
	}
	_, err := f.management.KeepConfig(t.Context(), &pb.KeepConfigRequest{Config: "network: {nameservers: [192.0.2.53]}"})
	wantError(t, err, codes.Aborted, "not on trial")
}

func TestNoTrialBeginsForACallerThatHasGone(t *testing.T) {
	f := newFixture()
	f.Status, f.Settings = named("rack7"), config.Default
	f.start(t)
	// A client would not send such a call, so the handler gets it directly.
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	handler := &management{node: &f.Server}
	_, err := handler.TryConfig(ctx, &pb.TryConfigRequest{Config: "network: {nameservers: [192.0.2.53]}", RevertAfter: durationpb.New(time.Minute)})
	wantError(t, err, codes.Canceled, "canceled")
	if _, tried := f.Machine.Network.Config.Lookup(); tried {
		t.Error("the network was applied")
	}
}

func TestKernelArgsThatWereNeverTriedAreNotKept(t *testing.T) {
	f := newFixture()
	f.Status, f.Settings, f.ParametersFile = named("rack7"), config.Default, filepath.Join(t.TempDir(), "parameters")
	f.start(t)
	const network = "network: {nameservers: [192.0.2.53]}\n"
	f.Machine.Network.Config.Set(must(config.ParseParameters("saved", []byte(network))).GetNetwork())
	keep := func(text string) error {
		_, err := f.management.KeepConfig(t.Context(), &pb.KeepConfigRequest{Config: text})
		return err
	}
	check(t, keep(network))
	wantError(t, keep(network+"kernelArgs: [quiet]"), codes.Aborted, "not on trial")
}

func TestFirstShutdownStands(t *testing.T) {
	f := newFixture()
	f.Status = named("rack7")
	f.start(t)
	shutdown := func(action pb.ShutdownAction, dryRun bool) error {
		_, err := f.management.Shutdown(t.Context(), &pb.ShutdownRequest{Action: action, DryRun: dryRun})
		return err
	}
	wantError(t, shutdown(0, false), codes.InvalidArgument, "no shutdown action")
	wantError(t, shutdown(pb.ShutdownAction_SHUTDOWN_ACTION_RESET, true), codes.FailedPrecondition, "local wipe")
	check(t, shutdown(pb.ShutdownAction_SHUTDOWN_ACTION_POWER_OFF, true))
	check(t, shutdown(pb.ShutdownAction_SHUTDOWN_ACTION_REBOOT, false))
	check(t, shutdown(pb.ShutdownAction_SHUTDOWN_ACTION_REBOOT, false))
	wantError(t, shutdown(pb.ShutdownAction_SHUTDOWN_ACTION_POWER_OFF, false), codes.FailedPrecondition, "already going down, to reboot")
	if got := must(f.management.GetStatus(t.Context(), &pb.GetStatusRequest{})).GetShuttingDown(); got != pb.ShutdownAction_SHUTDOWN_ACTION_REBOOT {
		t.Errorf("the status says %s", got)
	}
}

func TestApplicantAnswersOnlyItsPinnedCluster(t *testing.T) {
	f, other := newFixture(), newFixture()
	key, pin := must(identity.NewKey()), sha256.Sum256(f.cluster.Root.Certificate.Raw)
	self := must(x509.ParseCertificate(must(pki.SelfSign(key))))
	f.Credentials, f.Status = identity.Uncertified(key, self, self), named("rack7")
	f.Credentials.Pin = pin[:]
	f.start(t)
	ask := func(of *fixture, id string) error {
		user := of.certify(func(key []byte) ([]byte, error) { return of.cluster.IssueUser(identity.Owner, key) })
		creds := client.Credentials{Key: user.Key, Certificate: user.Certificate(), Authority: user.Authority()}
		node := must(client.DialApplicant(creds, f.listener.Addr().String(), id))
		defer node.Close()
		_, err := node.GetStatus(t.Context(), &pb.GetStatusRequest{})
		return err
	}
	check(t, ask(f, identity.NodeID(self.RawSubjectPublicKeyInfo)))
	check(t, ask(f, ""))
	wantError(t, ask(f, other.Credentials.ID()), codes.Unavailable, "instead of "+other.Credentials.ID())
	wantError(t, ask(other, ""), codes.Unauthenticated, "needs a certificate")
}

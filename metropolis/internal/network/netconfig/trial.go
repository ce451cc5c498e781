package netconfig

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

var (
	// ErrNotOnTrial means that a configuration was never tried, or has been reverted or replaced.
	ErrNotOnTrial = errors.New("that network is not on trial")
	// ErrNotApplied means that a trial has only just begun.
	ErrNotApplied = errors.New("the network is still being changed")
	// ErrRefused means that the kernel would not do all that a trial asked, which has ended it.
	ErrRefused = errors.New("the node cannot apply that network, and has returned to the saved one")
)

// A trial is a configuration that has not been saved. It lives in memory, so a restart ends it too.
type trial struct {
	saved  *storedv1.Network
	revert *time.Timer
}

// Try applies a valid configuration, and returns to the saved one unless Keep follows in time.
// It replaces any other trial.
func (n *Network) Try(config *storedv1.Network, revertAfter time.Duration, log *zap.Logger) {
	n.mu.Lock()
	defer n.mu.Unlock()
	t := &trial{saved: n.Config.Get()}
	if n.trial != nil {
		n.trial.revert.Stop()
		t.saved = n.trial.saved
	}
	t.revert = time.AfterFunc(revertAfter, func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		if n.trial == t {
			log.Warn("no one confirmed the new network, so the saved one returns")
			n.endTrial(t.saved)
		}
	})
	log.Info("trying a new network", zap.Duration("for", revertAfter))
	n.trial = t
	n.Config.Set(config)
}

// Keep calls save and ends the trial of config, once that is in effect. It can be repeated: with
// config saved and nothing on trial, save only has to say whether the rest of what it saves is there.
func (n *Network) Keep(config *storedv1.Network, save func(onTrial bool) error) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	current, state := n.Config.Get(), n.State.Get()
	switch {
	case !proto.Equal(config, current):
		return ErrNotOnTrial
	case n.trial == nil:
		return save(false)
	case state.Config != current:
		return ErrNotApplied
	case len(state.Faults) > 0:
		n.endTrial(n.trial.saved)
		return fmt.Errorf("%w: %s", ErrRefused, strings.Join(state.Faults, "; "))
	case !state.Address.IsValid():
		return ErrNotApplied
	}
	if err := save(true); err != nil {
		return err
	}
	n.endTrial(current)
	return nil
}

func (n *Network) endTrial(outcome *storedv1.Network) {
	n.trial.revert.Stop()
	n.trial = nil
	n.Config.Set(outcome)
}

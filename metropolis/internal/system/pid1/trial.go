package pid1

import (
	"os"
	"strings"
	"time"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/system/slots"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// The node process judges a slot that is on trial. Init steps in only if that process cannot.
const (
	// TrialTimeout is how long the node process may take over it.
	TrialTimeout = 10 * time.Minute
	trialGrace   = 5 * time.Minute
	trialCrashes = 3

	// TrialFile holds a storedv1.Trial.
	TrialFile = storage.StateDir + "/trial"
	// onTrialFile exists from a trial's boot until its slot is kept.
	onTrialFile = storage.RunDir + "/on-trial"

	maxTrialFailure = 400
)

// OnTrial reports whether the running slot has yet to be kept.
func OnTrial() bool {
	_, err := os.Stat(onTrialFile)
	return err == nil
}

// EndTrial tells Init that the running slot has been kept.
func EndTrial() error { return os.Remove(onTrialFile) }

// FailTrial leaves word for the old slot of why the node is about to fall back. The first cause stands.
func FailTrial(why string) error {
	trial := &storedv1.Trial{}
	if err := storage.Load(TrialFile, trial); err != nil || trial.GetFailure() != "" {
		return err
	}
	trial.Failure = strings.ToValidUTF8(why[:min(len(why), maxTrialFailure)], "")
	return storage.Save(TrialFile, trial)
}

func (p *initProcess) beginTrial(slot slots.Slot) error {
	p.say("slot %s is on trial", slot)
	if p.trialDeadline != nil {
		p.trialDeadline.Stop()
	}
	p.trialDeadline = time.AfterFunc(TrialTimeout+trialGrace, func() {
		if p.giveUpTrial("its node process hung") {
			p.platform.endHungNode()
		}
	})
	p.trialLost.Store(false)
	return storage.WriteDerived(onTrialFile, nil)
}

// giveUpTrial reports whether the node is on trial. If so, a machine is now on its way to a reboot,
// and a node in namespaces must be booted again.
func (p *initProcess) giveUpTrial(why string) bool {
	if !OnTrial() {
		return false
	}
	p.trialLost.Store(true)
	p.platform.leaveSlot() // first, since the disk may hang
	p.say("falling back: %s", Printable(why))
	_ = FailTrial(why) // Without it, the old slot knows that the trial failed, but not why.
	return true
}

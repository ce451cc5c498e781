package machine

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/mdlayher/genetlink"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// Power is a way for a machine to go down.
type Power string

// The ways to go down. Reset erases the node's identity and data, and reboots.
const (
	Reboot   Power = "reboot"
	PowerOff Power = "power off"
	Reset    Power = "reset"
)

// powerFile tells Init what the next SIGTERM means. Without it, that is Reboot.
const powerFile = storage.RunDir + "/power"

// CheckPower returns why the node cannot go down in this way.
func (m *Machine) CheckPower(action Power) error {
	if action == Reset && !OnMetal() {
		return errors.New("a local node has no disk of its own to wipe: use `metroctl node delete`, then `metroctl local wipe`")
	}
	return conflict(m.Going.Get(), action)
}

// GoDown sets Going. The first request stands.
func (m *Machine) GoDown(action Power) error {
	if err := m.CheckPower(action); err != nil {
		return err
	}
	m.Going.Update(func(going Power) Power { return cmp.Or(going, action) })
	return conflict(m.Going.Get(), action)
}

func conflict(going, requested Power) error {
	if going != "" && going != requested {
		return fmt.Errorf("it is already going down, to %s", going)
	}
	return nil
}

// Halt brings the node process its SIGTERM, and sees to action after that. In namespaces, powering
// off ends the node's init, and a reboot is left to ExitStatus.
func Halt(action Power) error {
	if err := RequireInit(); err != nil {
		return err
	}
	switch {
	case OnMetal():
		return requestPower(action)
	case action == PowerOff:
		return unix.Kill(1, unix.SIGTERM)
	}
	return unix.Kill(os.Getpid(), unix.SIGTERM)
}

// ExitStatus is for the end of the node process. It tells Init if a node in namespaces was to reboot.
func (m *Machine) ExitStatus() int {
	if m.Going.Get() == Reboot && !OnMetal() {
		return exitReboot
	}
	return 0
}

// requestPower asks Init to take the machine down, and returns at once. The
// node process then gets SIGTERM, and has 90 seconds to exit.
func requestPower(action Power) error {
	if !OnMetal() {
		return errors.New("this node shares its kernel with a host, and has no power of its own")
	}
	if action == Reset {
		if err := markReset(); err != nil {
			return err
		}
	}
	if err := storage.WriteDerived(powerFile, []byte(action)); err != nil {
		return err
	}
	return unix.Kill(1, unix.SIGTERM)
}

// markReset makes a reset outlast a power cut: the next boot completes it.
func markReset() error {
	b, err := openBootDisk()
	if err != nil {
		return err
	}
	return errors.Join(b.setStage(storedv1.Label_STAGE_RESET), b.file.Close())
}

func requestedPower() Power {
	action, _ := os.ReadFile(powerFile) // empty on error
	return cmp.Or(Power(action), Reboot)
}

// watchButton is the service that powers off when the power button is pressed. ACPI's own
// events serve for every such button, so no input device has to be found.
func (m *Machine) watchButton(ctx context.Context) error {
	conn, err := genetlink.Dial(nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	family, err := conn.GetFamily("acpi_event")
	if errors.Is(err, os.ErrNotExist) {
		supervisor.Note(ctx, "this machine has no ACPI")
		return nil
	}
	for _, group := range family.Groups {
		err = errors.Join(err, conn.JoinGroup(group.ID))
	}
	for err == nil {
		supervisor.Healthy(ctx)
		var events []genetlink.Message
		if events, _, err = conn.Receive(); slices.ContainsFunc(events, isPowerButton) && m.GoDown(PowerOff) == nil {
			supervisor.Log(ctx).Info("the power button was pressed")
		}
	}
	return fmt.Errorf("listening to ACPI: %w", err)
}

// isPowerButton reads an event's one attribute, which begins with the class of the device.
func isPowerButton(event genetlink.Message) bool {
	return bytes.HasPrefix(event.Data[min(unix.NLA_HDRLEN, len(event.Data)):], []byte("button/power\x00"))
}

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

	"metropolis.local/pkg/supervisor"
)

// CheckPower returns why the node cannot go down in this way.
func (m *Machine) CheckPower(action Power) error {
	if action == Reset && !OnMetal() {
		return errors.New("a local node has no disk of its own to wipe: use `metroctl node delete`, then `metroctl local wipe`")
	}
	return conflict(m.Going.Get(), action)
}

// GoDown sets Going. The first wish stands.
func (m *Machine) GoDown(action Power) error {
	if err := m.CheckPower(action); err != nil {
		return err
	}
	m.Going.Update(func(going Power) Power { return cmp.Or(going, action) })
	return conflict(m.Going.Get(), action)
}

func conflict(going, wish Power) error {
	if going != "" && going != wish {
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
		return RequestPower(action)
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

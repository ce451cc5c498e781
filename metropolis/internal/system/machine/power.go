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

	"metropolis.local/metropolis/internal/system/pid1"
	"metropolis.local/pkg/supervisor"
)

// CheckPower returns why the node cannot go down in this way.
func (m *Machine) CheckPower(action pid1.Power) error {
	return cmp.Or(pid1.Current().CheckPower(action), conflict(m.Going.Get(), action))
}

// GoDown sets Going. The first request stands.
func (m *Machine) GoDown(action pid1.Power) error {
	if err := m.CheckPower(action); err != nil {
		return err
	}
	m.Going.Update(func(going pid1.Power) pid1.Power { return cmp.Or(going, action) })
	return conflict(m.Going.Get(), action)
}

func conflict(going, requested pid1.Power) error {
	if going != "" && going != requested {
		return fmt.Errorf("it is already going down, to %s", going)
	}
	return nil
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
		if events, _, err = conn.Receive(); slices.ContainsFunc(events, isPowerButton) && m.GoDown(pid1.PowerOff) == nil {
			supervisor.Log(ctx).Info("the power button was pressed")
		}
	}
	return fmt.Errorf("listening to ACPI: %w", err)
}

// isPowerButton reads an event's one attribute, which begins with the class of the device.
func isPowerButton(event genetlink.Message) bool {
	return bytes.HasPrefix(event.Data[min(unix.NLA_HDRLEN, len(event.Data)):], []byte("button/power\x00"))
}

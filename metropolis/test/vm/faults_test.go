package vm

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"metropolis.local/metropolis/internal/system/disk"
	"metropolis.local/metropolis/test/internal/cluster"
)

const (
	clockBehind = "base=2001-01-01"
	clockAhead  = "base=2060-01-01"
)

// unlucky is a machine with a dead clock battery, two NICs, a bad network and bad power.
type unlucky struct {
	operator
	*machine
	lan      *lan
	original string    // a copy of the disk that has never booted
	synced   time.Time // NTP has confirmed some later time
}

func TestUnluckyMachine(t *testing.T) {
	l := newLAN(t)
	s := &unlucky{operator: newOperator(t), machine: newMachine(t, l, 1), lan: l}
	l.noDHCP.Store(true)
	l.noNTP.Store(true)
	l.noRouter.Store(true)

	step(t, "power fails while the first boot claims the disk", s.cutFirstBoot)
	step(t, "it says that it waits for DHCP, and works with two NICs and no default route", s.awaitDHCP)
	step(t, "with no NTP, time starts from the build", s.checkBuildTime)
	step(t, "late NTP sets the clock forward", s.synchronise)
	step(t, "power fails just after the images are imported", s.cutAfterImport)
	step(t, "it can be managed with a clock that is years ahead", s.bootAhead)
	step(t, "late NTP sets the clock back", s.synchronise)
	step(t, "pods run", func(t *testing.T) { s.runPod(t, "web", s.name, "") })
	step(t, "with no NTP, time starts from the last that it confirmed", s.bootBehind)
	step(t, "with its data gone, it does not bootstrap again", s.loseData)
	step(t, "metroctl refuses a cluster from a copy of the original disk", s.bootCopy)
}

// restart cuts the power, and boots with no NTP. The second NIC has a link, and nothing behind it.
func (s *unlucky) restart(t *testing.T, clock string) {
	s.cutPower()
	s.lan.noNTP.Store(true)
	s.powerOn(t, "-rtc", clock, "-nic", "hubport,hubid=0,model=e1000e,mac=52:54:00:00:01:99")
}

func (s *unlucky) cutFirstBoot(t *testing.T) {
	s.Metroctl(t, "install --bootstrap", s.disk())
	s.original = s.disk() + ".original"
	must(t, exec.Command("cp", "--sparse=always", s.disk(), s.original).Run())
	s.restart(t, clockBehind)
	s.awaitConsole(t, "claiming /dev/vda")
	await(t, "the new partition table", time.Millisecond, func() error {
		return s.withDisk(func(d *disk.Disk) error {
			if _, size := d.Extent(disk.State); size == 0 {
				return os.ErrNotExist
			}
			return nil
		})
	})
	s.cutPower()
}

func (s *unlucky) withDisk(use func(*disk.Disk) error) error {
	f, err := os.OpenFile(s.disk(), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	d, err := disk.Open(f)
	if err != nil {
		return err
	}
	return use(d)
}

func (s *unlucky) awaitDHCP(t *testing.T) {
	s.restart(t, clockBehind)
	s.awaitConsole(t, "DHCP on eth0", "DHCP on eth1")
	s.lan.noDHCP.Store(false)
	contains(t, s.Metroctl(t, "node list --endpoints", s.address), s.name)
}

func (s *unlucky) checkClockIsPast(t *testing.T, floor time.Time) {
	t.Helper()
	s.awaitOutput(t, "debug tree "+s.address, "waiting for a time server")
	now, err := s.clock(s.address)
	must(t, err)
	if now.Before(floor) {
		t.Fatalf("the node's time is %s, before %s", now, floor)
	}
}

func (s *unlucky) checkBuildTime(t *testing.T) {
	// This test is older than any image that it runs.
	s.checkClockIsPast(t, time.Date(2026, 12, 1, 0, 0, 0, 0, time.UTC))
}

func (s *unlucky) synchronise(t *testing.T) {
	s.synced = time.Now()
	s.lan.noNTP.Store(false)
	s.awaitOutput(t, "node logs "+s.address+" machine", "NTP stepped the clock")
	await(t, "the node to keep the host's time", time.Second, func() error {
		now, err := s.clock(s.address)
		if err == nil && (now.Before(s.synced) || now.After(time.Now().Add(time.Second))) {
			err = fmt.Errorf("its time is %s", now)
		}
		return err
	})
}

func (s *unlucky) cutAfterImport(t *testing.T) {
	s.Metroctl(t, "node add role kw --no-wait", s.name)
	s.awaitConsole(t, "the built-in images are ready")
	s.cutPower()
}

func (s *unlucky) bootAhead(t *testing.T) {
	s.restart(t, clockAhead)
	s.checkClockIsPast(t, time.Date(2060, 1, 1, 0, 0, 0, 0, time.UTC))
	s.awaitOutput(t, "node describe", "HEALTHY")
}

func (s *unlucky) bootBehind(t *testing.T) {
	s.restart(t, clockBehind)
	s.checkClockIsPast(t, s.synced)
}

func (s *unlucky) loseData(t *testing.T) {
	s.cutPower()
	must(t, s.withDisk(func(d *disk.Disk) error { return d.Erase() }))
	s.restart(t, clockBehind)
	s.awaitConsole(t, "has spent its ticket or bootstrap", "waiting for an operator")
	if strings.Contains(s.console(), "enrolled") {
		t.Error("the node has enrolled")
	}
}

func (s *unlucky) bootCopy(t *testing.T) {
	s.cutPower()
	must(t, os.Rename(s.original, s.disk()))
	s.restart(t, clockBehind)
	s.awaitConsole(t, "enrolled")
	await(t, "metroctl to meet the other cluster", time.Second, func() error {
		return cluster.Contains(s.Refusal(t, "node list --timeout 5s --endpoints", s.address), "belongs to another cluster")
	})
}

package pid1

// The rest of a machine's boot needs a kernel, and is tested in virtual machines.

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/system/disk"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

func TestAHostIsNoMachine(t *testing.T) {
	if Current().OwnsKernel() {
		t.Fatal("the host was taken for a machine")
	}
	if got, want := Current().Reserved(), (Reservation{MemoryMiB: 512}); got != want {
		t.Errorf("reserved %v, want %v", got, want)
	}
}

func TestChooseParameters(t *testing.T) {
	type parameters = storedv1.Parameters
	given := func(name, nameserver, ticket string) *parameters {
		p := &parameters{Name: name}
		if nameserver != "" {
			p.Network = &storedv1.Network{Nameservers: []string{nameserver}}
		}
		if ticket != "" {
			p.Enrolment = &storedv1.Parameters_Ticket{Ticket: ticket}
		}
		return p
	}
	used := given("", "", "used")
	for story, c := range map[string]struct{ disk, saved, outside, want *parameters }{
		"nothing anywhere":            {want: given("", "", "")},
		"a volume names a joiner":     {disk: given("a", "dns", "new"), outside: &parameters{Name: "b", Network: &storedv1.Network{}}, want: given("b", "dns", "new")},
		"a first boot was cut short":  {saved: used, outside: given("b", "", "used"), want: given("b", "", "used")},
		"a mistake is put right":      {saved: given("a", "bad", "used"), outside: given("", "dns", "new"), want: given("a", "dns", "new")},
		"the old ticket after a wipe": {disk: used, outside: given("b", "", "used"), want: given("b", "", "")},
	} {
		label := &storedv1.Label{}
		disk.Spend(label, used)
		label.Parameters = c.disk
		if got := choose(label, c.saved, c.outside); !proto.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", story, got, c.want)
		}
	}
}

func TestNoCloudType(t *testing.T) {
	for _, c := range []struct {
		fields map[int]string
		want   string
	}{
		{map[int]string{32769: "CD001", 32808: "cidata   "}, "iso9660"},
		{map[int]string{32769: "CD001", 32808: "cidata2"}, ""},
		{map[int]string{54: "FAT12", 43: "CIDATA     "}, "vfat"},
		{map[int]string{82: "FAT32", 71: "CIDATA     "}, "vfat"},
		{map[int]string{82: "FAT32", 71: "METROPOLIS "}, ""},
		{map[int]string{43: "CIDATA     "}, ""},
	} {
		volume := make([]byte, 64<<10)
		for offset, text := range c.fields {
			copy(volume[offset:], text)
		}
		if got := noCloudType(bytes.NewReader(volume)); got != c.want {
			t.Errorf("%v is %q, want %q", c.fields, got, c.want)
		}
	}
}

func TestOutputKeepsItsLastWholeLines(t *testing.T) {
	var console, all strings.Builder
	out, err := newOutput(&console)
	if err != nil {
		t.Fatal(err)
	}
	for i := 0; all.Len() < 3*outputLimit; i++ {
		fmt.Fprintf(&all, "line %d\n", i)
	}
	if _, err := out.writer.WriteString(all.String()); err != nil {
		t.Fatal(err)
	}
	kept := string(out.finish())
	if len(kept) > outputLimit || len(kept) < outputLimit/2 || !strings.HasSuffix(all.String(), "\n"+kept) {
		t.Errorf("kept %d bytes, which begin %.20q", len(kept), kept)
	}
	if console.String() != all.String() {
		t.Errorf("the console got %d bytes of %d", console.Len(), all.Len())
	}
}

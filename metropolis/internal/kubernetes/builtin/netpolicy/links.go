package netpolicy

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"

	"github.com/fsnotify/fsnotify"
	"github.com/vishvananda/netlink"

	"metropolis.local/metropolis/internal/network/netdump"
)

// linkName is how the ptp plugin names the node's end of a pod's veth. The name
// is random, so unlike an address it is not passed on to the next pod.
var linkName = regexp.MustCompile(`^veth[0-9a-f]{8}$`)

// A link connects one of this node's pods.
type link struct {
	name              string
	address           netip.Addr
	namespace, podUID string
}

// readLinks returns the links that exist and that CNI has a record of. It writes
// one before the pod's sandbox starts, long before the API learns the address.
func readLinks(dir string) ([]link, error) {
	files, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	present, err := netdump.Whole(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("listing links: %w", err)
	}
	var links []link
	for _, file := range files {
		data, err := os.ReadFile(filepath.Join(dir, file.Name()))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		// Records outlast a power cut, and their links do not.
		if l, ok := parseLink(data); ok && slices.ContainsFunc(present, func(p netlink.Link) bool { return p.Attrs().Name == l.name }) {
			links = append(links, l)
		}
	}
	return links, nil
}

// parseLink reads a record of libcni's cache. It is not ok if the record is
// half written, or is of some other kind of link.
func parseLink(data []byte) (l link, ok bool) {
	var record struct {
		Args   [][2]string `json:"cniArgs"`
		Result struct {
			Interfaces []struct{ Name, Sandbox string }
			IPs        []struct{ Address netip.Prefix }
		}
	}
	if json.Unmarshal(data, &record) != nil || len(record.Result.IPs) == 0 {
		return l, false
	}
	l.address = record.Result.IPs[0].Address.Addr()
	for _, i := range record.Result.Interfaces {
		if i.Sandbox == "" {
			l.name = i.Name
		}
	}
	for _, arg := range record.Args {
		switch arg[0] {
		case "K8S_POD_NAMESPACE":
			l.namespace = arg[1]
		case "K8S_POD_UID":
			l.podUID = arg[1]
		}
	}
	return l, linkName.MatchString(l.name) && l.address.Is4()
}

// watchLinks calls changed whenever the records in dir may have, until stop.
func watchLinks(dir string, changed func()) (stop func(), err error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, fmt.Errorf("watching %s: %w", dir, err)
	}
	if err := watcher.Add(dir); err != nil {
		return nil, errors.Join(fmt.Errorf("watching %s: %w", dir, err), watcher.Close())
	}
	var watching sync.WaitGroup
	watching.Go(func() {
		for open := true; open; changed() {
			select {
			case _, open = <-watcher.Events:
			case _, open = <-watcher.Errors: // events were lost
			}
		}
	})
	return func() {
		_ = watcher.Close()
		watching.Wait()
	}, nil
}

package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// requestTimeout bounds one connection or request to a pod or an apiserver.
const requestTimeout = 10 * time.Second

// Process is a process of a node. Two are equal only if no restart lies between them.
//
// It is reached through the node's own /proc, which lists the node's pid namespace and nothing else.
type Process struct {
	Program string // from argv[0]
	PID     int    // inside the node
	dir     string
}

// Processes lists the node's live processes, oldest first.
func (n Node) Processes() ([]Process, error) {
	if err := n.Init().checkForeign("pid"); err != nil {
		return nil, fmt.Errorf("%s is not running: %w", n.Name, err)
	}
	entries, err := os.ReadDir(n.Path("/proc"))
	var all []Process
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		p := Process{PID: pid, dir: n.Path("/proc/" + entry.Name())}
		if argv0, _, _ := strings.Cut(p.read("cmdline"), "\x00"); argv0 != "" {
			p.Program = filepath.Base(argv0)
			all = append(all, p)
		}
	}
	slices.SortFunc(all, func(a, b Process) int { return cmp.Compare(a.PID, b.PID) })
	return all, err
}

func (n Node) find(match func(Process) bool) (Process, error) {
	all, err := n.Processes()
	if i := slices.IndexFunc(all, match); i >= 0 {
		return all[i], nil
	}
	return Process{}, cmp.Or(err, fmt.Errorf("%s has no such process", n.Name))
}

// Process waits for the node to run a program, and returns its oldest process.
func (n Node) Process(t *testing.T, program string) (p Process) {
	t.Helper()
	Eventually(t, program+" to run", func() (err error) {
		p, err = n.find(func(p Process) bool { return p.Program == program })
		return err
	})
	return p
}

// read returns nothing if the process has gone.
func (p Process) read(file string) string {
	data, _ := os.ReadFile(filepath.Join(p.dir, file))
	return string(data)
}

// Namespace names one of the process's namespaces, such as "net".
func (p Process) Namespace(kind string) (string, error) {
	return os.Readlink(filepath.Join(p.dir, "ns", kind))
}

// checkForeign keeps a fault off the host, should a node's pid have been reused there.
func (p Process) checkForeign(kind string) error {
	its, err := p.Namespace(kind)
	// Not /proc/self: that is the main thread, which may be in a node's network just now.
	ours, ourErr := os.Readlink("/proc/thread-self/ns/" + kind)
	if err = errors.Join(err, ourErr); err == nil && its == ours {
		return fmt.Errorf("%s is in the host's %s namespace", p.dir, kind)
	}
	return err
}

// Signal sends the process a signal. For SIGKILL, it also waits for the process to go.
func (p Process) Signal(t *testing.T, signal unix.Signal) {
	t.Helper()
	Must(t, p.TrySignal(signal))
	if signal == unix.SIGKILL {
		Eventually(t, p.Program+" to die", func() error {
			if p.read("stat") != "" {
				return errors.New("it is still there")
			}
			return nil
		})
	}
}

// TrySignal sends a signal to a process that may have ended.
func (p Process) TrySignal(signal unix.Signal) error {
	dir, err := os.Open(p.dir) // serves as a pidfd
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := p.checkForeign("pid"); err != nil {
		return err
	}
	return unix.PidfdSendSignal(int(dir.Fd()), signal, nil, 0)
}

// InNetwork runs f in the process's network namespace. Sockets that f opens, and programs that it
// starts, stay there; goroutines that it starts do not.
func (p Process) InNetwork(f func() error) error {
	there, err := os.Open(filepath.Join(p.dir, "ns/net"))
	if err != nil {
		return err
	}
	defer there.Close()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return err
	}
	defer home.Close()
	if err := p.checkForeign("net"); err != nil {
		return err
	}
	if err := unix.Setns(int(there.Fd()), unix.CLONE_NEWNET); err != nil {
		return err
	}
	defer func() {
		if err := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET); err != nil {
			panic(fmt.Sprint("a thread is stranded in a node's network: ", err))
		}
	}()
	return f()
}

// Dial connects from the process's network to an IP address and port.
func (p Process) Dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = p.InNetwork(func() (err error) {
		conn, err = (&net.Dialer{Timeout: requestTimeout}).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Get fetches a URL from the process's network, over a new connection.
func (p Process) Get(url string) (string, error) {
	return Fetch(&http.Transport{DialContext: p.Dial}, url, nil)
}

// Fetch makes one request over a new connection, with no retry. It returns the trimmed body, or an
// error unless the status is 200.
func Fetch(transport *http.Transport, url string, header http.Header) (string, error) {
	request, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	maps.Copy(request.Header, header)
	request.Close = true
	response, err := (&http.Client{Transport: transport, Timeout: requestTimeout}).Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s answers %s: %s", url, response.Status, body)
	}
	return strings.TrimSpace(string(body)), err
}

package e2e

import (
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"metropolis.local/metropolis/test/internal/cluster"
)

func TestNodeProgramRefusesToRunOnTheHost(t *testing.T) {
	program, err := os.Open(cluster.New(t).NodeProgram())
	must(t, err)
	defer program.Close()
	for name, want := range map[string]string{
		"metropolis":      "runs only as PID 1",
		"metropolis-node": "runs only as a child of a node's init",
	} {
		t.Run(name, func(t *testing.T) {
			// Should the refusal ever break, a user with no rights, in other namespaces, does no harm.
			// That user may be unable to reach the program by its path.
			const nobody = 65534
			cmd := &exec.Cmd{
				Path: "/proc/self/fd/3", Args: []string{name}, Dir: "/", ExtraFiles: []*os.File{program},
				SysProcAttr: &syscall.SysProcAttr{
					Credential: &syscall.Credential{Uid: nobody, Gid: nobody},
					Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWNET,
				},
			}
			output, err := cmd.CombinedOutput()
			if _, exited := errors.AsType[*exec.ExitError](err); !exited {
				t.Fatalf("want an exit status other than 0, got %v", err)
			}
			contains(t, string(output), want, "metroctl local up")
		})
	}
}

func TestKilledLocalUp(t *testing.T) {
	c := cluster.New(t)
	killUp := func(t *testing.T, after time.Duration) {
		up := c.MetroctlCommand(t.Context(), "local up --nodes 2")
		must(t, up.Start())
		time.Sleep(after)
		must(t, up.Process.Kill())
		t.Logf("it ended with %v, and left %d things", up.Wait(), len(c.Footprint(t)))
	}

	// Most of what touches the host comes early, so the moments are closest there.
	random := rand.New(rand.NewPCG(1, 2))
	for span := 25 * time.Millisecond; span < 4*time.Second; span *= 2 {
		moment := (span + time.Duration(random.Int64N(int64(span)))).Round(time.Millisecond)
		step(t, "down leaves nothing of one killed after "+moment.String(), func(t *testing.T) {
			killUp(t, moment)
			downLeavesNothing(t, c)
		})
	}
	step(t, "another run finishes the work", func(t *testing.T) {
		killUp(t, time.Second)
		c.Up(t, "--nodes 2")
		c.RunPod(t, "web", "node-2")
		downLeavesNothing(t, c)
	})
}

func downLeavesNothing(t *testing.T, c *cluster.Cluster) {
	t.Helper()
	c.DownLeavesNothing(t)
	cluster.Equal(t, "the local nodes", c.Metroctl(t, "local list -o json"), "[]\n")
	contains(t, c.Refusal(t, "node list"), "no context is in use")
}

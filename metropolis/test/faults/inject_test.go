package faults

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/test/internal/cluster"
)

// longestHold outlasts an election, the leader's lease and a heartbeat's timeout.
const longestHold = 12 * time.Second

// fault returns once it has been healed, and does not wait for the cluster to recover.
type fault func(*run, *rand.Rand)

// faults are those that a cluster must survive in any state.
func faults() []fault {
	return []fault{
		(*run).killNode, (*run).killNode,
		(*run).freezeNode,
		(*run).killProcess, (*run).killProcess,
		(*run).freezeProcess,
		(*run).partition, (*run).deafen, (*run).mute,
		(*run).losePackets,
	}
}

func (r *run) announce(kind, format string, args ...any) {
	r.t.Helper()
	r.injected[kind]++
	r.logf("%s: %s", kind, fmt.Sprintf(format, args...))
}

// hold lets a fault last. Short ones are the likelier, since they end in the middle of the reaction.
func hold(dice *rand.Rand) {
	time.Sleep(time.Duration(dice.Float64() * dice.Float64() * float64(longestHold)))
}

// victim favours the pool, where the guarantees are kept.
func victim(dice *rand.Rand) string { return pick(dice, slices.Concat(pool, pool, workers)) }

func (r *run) killNode(dice *rand.Rand) {
	name := victim(dice)
	r.announce("kill a node", "%s", name)
	r.kill(name)
	hold(dice)
	r.start(name)
}

func (r *run) freezeNode(dice *rand.Rand) {
	name := victim(dice)
	r.announce("freeze a node", "%s", name)
	r.Metroctl(r.t, "local freeze", name)
	hold(dice)
	r.Metroctl(r.t, "local thaw", name)
}

// signal sends one of a node's own programs a signal. It picks again if that has just ended.
func (r *run) signal(dice *rand.Rand, kind string, signal unix.Signal) (p cluster.Process) {
	node := r.Node(r.t, victim(dice))
	cluster.Eventually(r.t, "a process of "+node.Name, func() error {
		all, err := node.Processes()
		all = slices.DeleteFunc(all, func(p cluster.Process) bool {
			return !strings.HasPrefix(p.Program, "kube") && !slices.Contains([]string{"metropolis-node", "etcd", "containerd"}, p.Program)
		})
		if len(all) == 0 {
			return fmt.Errorf("it has none: %w", err)
		}
		slices.SortFunc(all, func(a, b cluster.Process) int { return strings.Compare(a.Program, b.Program) })
		p = pick(dice, all)
		return p.TrySignal(signal)
	})
	r.announce(kind, "%s of %s", p.Program, node.Name)
	return p
}

func (r *run) killProcess(dice *rand.Rand) {
	r.signal(dice, "kill a process", unix.SIGKILL)
	hold(dice)
}

func (r *run) freezeProcess(dice *rand.Rand) {
	p := r.signal(dice, "freeze a process", unix.SIGSTOP)
	hold(dice)
	_ = p.TrySignal(unix.SIGCONT) // Its supervisor may have killed it.
}

// cut drops what each of receivers gets from senders. Clients still reach both sides, and so can
// catch either one answering alone.
func (r *run) cut(senders, receivers []string) (heal func()) {
	var matches []string
	for _, name := range senders {
		matches = append(matches, "ip saddr "+r.machines[name].address.Load().String())
	}
	var undos []func()
	for _, name := range receivers {
		undos = append(undos, r.Node(r.t, name).Drop(r.t, matches...))
	}
	return func() {
		for _, undo := range undos {
			undo()
		}
	}
}

// split returns one or two nodes, and the rest.
func split(dice *rand.Rand) (few, rest []string) {
	few = slices.Compact([]string{pick(dice, pool), victim(dice)})
	return few, slices.DeleteFunc(everyNode(), func(name string) bool { return slices.Contains(few, name) })
}

func (r *run) partition(dice *rand.Rand) {
	few, rest := split(dice)
	r.announce("partition", "%s from the rest", few)
	defer r.cut(few, rest)()
	defer r.cut(rest, few)()
	hold(dice)
}

func (r *run) deafen(dice *rand.Rand) {
	few, rest := split(dice)
	r.announce("one-way partition", "%s hear no one else", few)
	defer r.cut(rest, few)()
	hold(dice)
}

func (r *run) mute(dice *rand.Rand) {
	few, rest := split(dice)
	r.announce("one-way partition", "no one else hears %s", few)
	defer r.cut(few, rest)()
	hold(dice)
}

func (r *run) losePackets(dice *rand.Rand) {
	name, percent := victim(dice), 10+dice.IntN(50)
	r.announce("packet loss", "%d%% at %s", percent, name)
	defer r.Node(r.t, name).Drop(r.t, fmt.Sprint("numgen random mod 100 < ", percent))()
	hold(dice)
}

package serving

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/test/internal/cluster"
)

// What the manual promises.
const (
	failover   = 3 * time.Second
	restart    = 3 * time.Second
	deadWorker = 10 * time.Second
)

// A fault returns once it has been healed. One that makes no call to strike may cost no request.
type fault struct {
	name   string
	inject func(*run)
}

func allFaults() []fault {
	return []fault{
		{"the apiserver is killed", func(r *run) { r.signal(controller, "kube-apiserver", unix.SIGKILL); r.hold(0) }},
		{"etcd freezes", func(r *run) { r.withoutQuorum(func() { r.hold(0) }) }},
		{"the controller dies", func(r *run) { r.local("kill", controller); r.hold(0); r.local("start", controller) }},
		{"a webhook is down", (*run).deadWebhook},
		{"a kubelet, kube-proxy or containerd is killed", (*run).killComponent},
		{"a node process is killed", (*run).killNodeProcess},
		{"a node process is killed with no quorum", func(r *run) { r.withoutQuorum(r.killNodeProcess) }},
		{"a holder dies", func(r *run) { r.loseHolder("kill", "start", deadWorker) }},
		{"a holder is cut off", func(r *run) { r.loseHolder("isolate", "heal", deadWorker) }},
		// Its kernel answers, so it is taken for busy and its pod stays an endpoint.
		{"a holder freezes", func(r *run) { r.loseHolder("freeze", "thaw", untilSettled) }},
		{"a holder is cut off with no quorum", func(r *run) { r.withoutQuorum(func() { r.loseHolder("isolate", "heal", untilSettled) }) }},
		{"a holder is shut down", func(r *run) { name := r.pickHolder(); r.local("stop", name); r.local("start", name) }},
		{"a holder loses its role", (*run).dropRole},
	}
}

// hold lets a fault last for least, and up to 4 s more.
func (r *run) hold(least time.Duration) {
	time.Sleep(least + time.Duration(r.dice.Int64N(int64(4*time.Second))))
}

func (r *run) local(verb, node string) { r.Metroctl(r.t, "local", verb, node) }

func (r *run) signal(node, program string, signal unix.Signal) cluster.Process {
	p := r.Node(r.t, node).Process(r.t, program)
	p.Signal(r.t, signal)
	return p
}

func (r *run) pick(choices ...string) string { return choices[r.dice.IntN(len(choices))] }

func (r *run) pickWorker() string {
	return cmp.Or(*victim, r.pick(append([]string{clientNode}, webNodes...)...))
}

func (r *run) pickHolder() (name string) {
	if slices.Contains(webNodes, *victim) {
		return *victim
	}
	address := cmp.Or(*victim, r.pick(rememberedAddress, askedAddress))
	cluster.Eventually(r.t, "the holder of "+address, func() (err error) {
		name, err = r.Holder(r.t, address, webNodes...)
		return err
	})
	r.t.Logf("%s holds %s", name, address)
	return name
}

func (r *run) withoutQuorum(f func()) {
	defer r.signal(controller, "etcd", unix.SIGSTOP).Signal(r.t, unix.SIGCONT)
	f()
}

func (r *run) deadWebhook() {
	r.Kubectl(r.t, "apply --filename testdata/webhook.yaml")
	r.hold(0)
	r.Kubectl(r.t, "delete --filename testdata/webhook.yaml")
}

func (r *run) killComponent() {
	node, program := r.pickWorker(), r.pick("kubelet", "kube-proxy", "containerd")
	r.t.Logf("%s of %s", program, node)
	r.signal(node, program, unix.SIGKILL)
	r.hold(0)
}

// killNodeProcess has a budget for the mesh too, which is in that process on a kernel with no WireGuard.
func (r *run) killNodeProcess() {
	node := r.pickWorker()
	r.t.Logf("that of %s", node)
	r.strike(budgets{holder: restart, endpoint: restart, nameServer: restart}, func() { r.signal(node, "metropolis-node", unix.SIGKILL) })
	time.Sleep(restart + time.Second)
}

// loseHolder lasts beyond its budgets, or they would prove nothing.
func (r *run) loseHolder(harm, heal string, endpoints time.Duration) {
	name := r.pickHolder()
	r.strike(budgets{holder: failover, endpoint: endpoints}, func() { r.local(harm, name) })
	if endpoints == untilSettled {
		endpoints = 0
	}
	time.Sleep(max(failover, endpoints) + time.Second)
	r.local(heal, name)
}

func (r *run) dropRole() {
	name := r.pickHolder()
	for _, verb := range []string{"remove", "add"} {
		r.Metroctl(r.t, fmt.Sprintf("node %s role kw --yes", verb), name)
	}
}

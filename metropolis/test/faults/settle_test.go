package faults

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	pb "metropolis.local/proto/metropolis/v1"
)

// settleBound is how long a cluster has, from the last fault's end, to match the desired roles.
const settleBound = time.Minute

// settle waits for the cluster to be whole, and then checks that the round has cost nothing.
func (r *run) settle() {
	healed := time.Now()
	r.traffic.working.Lock()
	defer r.traffic.working.Unlock()
	var s survey
	r.within(healed, "settle", func() (err error) {
		if err := r.operationsEnded(); err != nil {
			return err
		}
		if s.nodes, err = r.traffic.nodes(); err != nil {
			return err
		}
		return cmp.Or(r.rolesRun(s), r.membersMatch(s), r.traffic.watchesAgree(s), r.kubernetesMatches(s))
	})
	took := time.Since(healed)
	r.slowest = max(r.slowest, took)
	r.logf("settled in %.1f s", took.Seconds())

	r.must(r.recordsKept(s))
	r.within(time.Now(), "list what Kubernetes holds", r.configMapsKept)
	r.checkPods()
	if r.t.Failed() {
		r.t.FailNow()
	}
}

func (r *run) within(from time.Time, what string, check func() error) {
	r.t.Helper()
	for err := check(); err != nil; err = check() {
		if time.Since(from) > settleBound {
			r.t.Fatalf("the cluster did not %s within %s: %v", what, settleBound, err)
		}
		time.Sleep(250 * time.Millisecond)
	}
}

// rolesRun asks each node itself, since its record may be from before a fault.
func (r *run) rolesRun(s survey) error {
	for _, name := range everyNode() {
		node := s.nodes[name]
		report, err := r.traffic.ask(name, node.GetId())
		switch {
		case err != nil:
			return fmt.Errorf("%s does not answer: %w", name, err)
		case node.GetHealth() != pb.Health_HEALTH_HEALTHY, node.GetStatus().GetBootId() != report.GetBootId():
			return fmt.Errorf("%s has not been heard from: %v", name, node)
		case rolesOf(report.GetRunning()) != s.roles(name), rolesOf(node.GetStatus().GetRunning()) != s.roles(name):
			return fmt.Errorf("%s runs %+v, and its record is %v", name, rolesOf(report.GetRunning()), node)
		}
	}
	return nil
}

func (r *run) membersMatch(s survey) error {
	ctx, cancel := context.WithTimeout(r.t.Context(), callTimeout)
	defer cancel()
	status, err := r.traffic.anyCurator.GetCluster(ctx, &pb.GetClusterRequest{})
	if err != nil {
		return err
	}
	var voting []string
	for _, member := range status.GetMembers() {
		if !member.GetAlive() || member.GetLearner() {
			return fmt.Errorf("one member is %v", member)
		}
		voting = append(voting, member.GetName())
	}
	if !slices.Equal(voting, s.members()) || status.GetLeaderId() == "" {
		return fmt.Errorf("the members are %s, led by %q, and should be %s", voting, status.GetLeaderId(), s.members())
	}
	return nil
}

func (r *run) kubernetesMatches(s survey) error {
	list, err := r.Kubernetes().CoreV1().Nodes().List(r.t.Context(), metav1.ListOptions{})
	if err != nil {
		return err
	}
	var names []string
	for _, node := range list.Items {
		if !slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
		}) {
			return fmt.Errorf("the Node %s is not Ready", node.Name)
		}
		if node.Spec.Unschedulable {
			return fmt.Errorf("the Node %s is left cordoned", node.Name)
		}
		names = append(names, node.Name)
	}
	if want := s.holders(func(r roles) bool { return r.worker }); !slices.Equal(names, want) {
		return fmt.Errorf("the Nodes are %s, and should be %s", names, want)
	}
	return nil
}

func (r *run) recordsKept(s survey) (err error) {
	for name, want := range r.desired {
		if s.roles(name) != want {
			err = errors.Join(err, fmt.Errorf("%s was given %+v, and has %+v", name, want, s.roles(name)))
		}
	}
	listed := map[string]bool{}
	for _, node := range s.nodes {
		listed[node.GetId()] = true
	}
	for id, want := range r.traffic.listed {
		if listed[id] != want {
			err = errors.Join(err, fmt.Errorf("the enrolment or deletion of %s is lost", id))
		}
	}
	return err
}

// configMapsKept fails the test if a write is lost. Its error means only that it could not look.
func (r *run) configMapsKept() error {
	list, err := r.Kubernetes().CoreV1().ConfigMaps(metav1.NamespaceDefault).List(r.t.Context(), metav1.ListOptions{})
	if err != nil {
		return err
	}
	kept := map[string]bool{}
	for _, object := range list.Items {
		kept[object.Name] = true
	}
	for _, name := range r.traffic.configMaps {
		if !kept[name] {
			r.t.Errorf("the ConfigMap %s is lost", name)
		}
	}
	return nil
}

// checkPods holds the pods of nodes that stayed on to their old processes, and has both reach each other.
func (r *run) checkPods() {
	for _, name := range workers {
		pod := r.AwaitPod(r.t, "name=on-"+name)
		if before, untouched := r.pods[name]; untouched && pod != before {
			r.t.Errorf("the pod on %s has restarted: it was %+v, and is %+v", name, before, pod)
		}
		r.pods[name] = pod
	}
	left, right := r.pods[workers[0]], r.pods[workers[1]]
	r.within(time.Now(), "carry its pods' traffic", func() error { return errors.Join(left.Reach(right.Process), right.Reach(left.Process)) })
}

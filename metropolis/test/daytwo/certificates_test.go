package daytwo

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"flag"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"metropolis.local/metropolis/test/internal/cluster"
)

var certificatesFor = flag.Duration("certificates-for", 0, "run TestCertificates' pod for at least this long, and not only until its node's first certificates have expired")

// certificateFault is how either end of a connection reports a certificate that is too old.
var certificateFault = regexp.MustCompile(`.*(certificate has expired|expired certificate|bad certificate|\bUnauthorized\b|provide credentials).*`)

// shortLived is a node whose Kubernetes certificates last two minutes, and its pod.
type shortLived struct {
	*cluster.Cluster
	pod cluster.Pod
}

// TestCertificates has two clusters, so that they can wait for their certificates to expire together.
func TestCertificates(t *testing.T) {
	off, running := &shortLived{Cluster: cluster.New(t)}, &shortLived{Cluster: cluster.New(t)}
	var offExpiry, end time.Time
	var processes []cluster.Process

	step(t, "one cluster is switched off", func(t *testing.T) {
		off.up(t)
		offExpiry = off.lastExpiry(t)
		off.Metroctl(t, "local kill node-1")
	})
	step(t, "another runs on", func(t *testing.T) {
		running.up(t)
		end = time.Now().Add(*certificatesFor)
		if first := running.lastExpiry(t); first.After(end) {
			end = first
		}
		for _, program := range []string{"kube-apiserver", "kubelet", "kube-proxy"} {
			processes = append(processes, running.Node(t, "node-1").Process(t, program))
		}
		running.useUntil(t, offExpiry)
	})
	step(t, "the first returns alone once all has expired", func(t *testing.T) {
		off.Metroctl(t, "local start node-1")
		off.pod = off.AwaitPod(t, "name=old")
		off.awaitWorking(t)
		contains(t, off.Runbook(t, "upkeep.md", "The cluster was off for a long time", nil), "HEALTHY", " Ready")
		off.Metroctl(t, "local down --yes")
	})
	step(t, "the second has renewed its certificates, and restarted nothing", func(t *testing.T) {
		running.useUntil(t, end)
		running.awaitWorking(t)
		cluster.Equal(t, "the pod", running.AwaitPod(t, "name=old"), running.pod)
		for _, p := range processes {
			cluster.Equal(t, "the process of "+p.Program, running.Node(t, "node-1").Process(t, p.Program), p)
		}
		cluster.Equal(t, "what the node logged of old certificates", certificateFault.FindString(running.Metroctl(t, "node logs node-1")), "")
	})
}

func (s *shortLived) up(t *testing.T) {
	s.Up(t, "--config "+cluster.File(t, "cluster.yaml", "certificates: {lifetime: 2m}"))
	s.pod = s.RunPod(t, "old", "node-1")
}

// lastExpiry returns when the last of the certificates that the node and its owner now hold is void.
func (s *shortLived) lastExpiry(t *testing.T) (last time.Time) {
	t.Helper()
	owner, err := s.TLS().GetClientCertificate(&tls.CertificateRequestInfo{})
	must(t, err)
	pairs := []tls.Certificate{*owner}
	for _, dir := range []string{"controller", "worker/credentials"} {
		files, err := filepath.Glob(s.Node(t, "node-1").Path("/run/metropolis/" + dir + "/*.pem"))
		must(t, err)
		for _, file := range files {
			if pair, err := tls.LoadX509KeyPair(file, file); err == nil { // The rest are CAs.
				pairs = append(pairs, pair)
			}
		}
	}
	cluster.Equal(t, "the number of certificates", len(pairs), 11)
	for _, pair := range pairs {
		certificate, err := x509.ParseCertificate(pair.Certificate[0])
		must(t, err)
		if certificate.NotAfter.After(last) {
			last = certificate.NotAfter
		}
	}
	if time.Until(last) > 2*time.Minute {
		t.Fatalf("a certificate lasts until %s", last)
	}
	return last.Add(time.Second)
}

// useUntil goes through the apiserver and the kubelet to the pod, again and again. A renewal closes
// connections, so a call may fail, but never for a certificate.
func (s *shortLived) useUntil(t *testing.T, end time.Time) {
	t.Helper()
	node := s.Node(t, "node-1")
	for tick := time.Tick(2 * time.Second); time.Now().Before(end); <-tick {
		must(t, s.pod.Reach(node.Init()))
		if _, err := s.TryKubectl("exec old -- true"); err != nil && certificateFault.MatchString(err.Error()) {
			t.Fatal(err)
		}
	}
}

// awaitWorking needs each component: to make, place and start a pod, to name and route its
// Service, and to run a command in another.
func (s *shortLived) awaitWorking(t *testing.T) {
	t.Helper()
	s.Kubectl(t, "create deployment new --image", cluster.DemoImage)
	s.Kubectl(t, "expose deployment new --port 80 --target-port 8080")
	pod := s.AwaitPod(t, "app=new")
	cluster.Eventually(t, "the old pod to reach the new one", func() error {
		name, err := s.TryKubectl("exec old -- timeout 2 wget -q -O - http://new/hostname")
		return errors.Join(err, cluster.Contains(name, pod.Name))
	})
}

package health

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

const apiServerPort = "6443"

// Kubernetes is what an apiserver said, if the cluster has a quorum and a controller that runs.
type Kubernetes struct {
	// Silence says why no apiserver answered, and is empty if one did.
	Silence string
	// NotReady has, by name, why each worker's Node is not Ready.
	NotReady map[string]string
}

// expectsKubernetes reports whether there is an apiserver to ask.
func (s *Survey) expectsKubernetes() bool {
	return s.NoCurator == "" && slices.ContainsFunc(s.answered(), func(n *Node) bool {
		return n.record().GetRoles().GetKubernetesController() != nil && n.status().GetRunning().GetKubernetesController() != nil
	})
}

// judgeKubernetes leaves out the workers that have a finding for their silence or their role.
func judgeKubernetes(s *Survey) []Finding {
	if s.Kubernetes.Silence != "" {
		return clusterProblem("kubernetes", "its API does not answer: "+s.Kubernetes.Silence,
			"check TCP port 6443 to the controllers, and `metroctl debug tree` of each")
	}
	return s.each(func(n *Node) []Finding {
		why, notReady := s.Kubernetes.NotReady[n.Name]
		if !notReady || n.record().GetRoles().GetKubernetesWorker() == nil || n.status().GetRunning().GetKubernetesWorker() == nil {
			return nil
		}
		return n.problem("kubernetes", "its Node is not Ready: "+why, "`metroctl kubectl describe node NODE`; "+logs("roleserver.worker.kubelet"))
	})
}

// nodeList is the little that is read of Kubernetes' type.
type nodeList struct {
	Items []struct {
		Metadata struct{ Name string }
		Status   struct {
			Conditions []struct{ Type, Status, Message string }
		}
	}
}

func askKubernetes(ctx context.Context, c *client.Client, nodes []*Node) Kubernetes {
	ctx, cancel := context.WithTimeout(ctx, vitalsTimeout)
	defer cancel()
	cluster, err := c.GetCluster(ctx, &pb.GetClusterRequest{})
	var list nodeList
	if err == nil {
		list, err = listNodes(ctx, c, nodes)
	}
	if err != nil {
		return Kubernetes{Silence: client.Explain(err)}
	}
	notReady := map[string]string{}
	for _, n := range nodes {
		notReady[n.Name] = "its kubelet has not registered"
	}
	for _, node := range list.Items {
		notReady[node.Metadata.Name] = "its kubelet has not reported"
		for _, condition := range node.Status.Conditions {
			if condition.Type != "Ready" {
				continue
			}
			// One that lacks only a pod network, which the operator has yet to install, is as ready as it can be.
			awaitsNetwork := cluster.GetSettings().GetBuiltins().GetDisablePodNetwork() && strings.HasPrefix(condition.Message, "container runtime network not ready")
			if notReady[node.Metadata.Name] = condition.Message; condition.Status == "True" || awaitsNetwork {
				delete(notReady, node.Metadata.Name)
			}
		}
	}
	return Kubernetes{NotReady: notReady}
}

// listNodes asks the first controller to say that it is ready.
func listNodes(ctx context.Context, c *client.Client, nodes []*Node) (list nodeList, err error) {
	config, err := c.KubernetesTLS(ctx)
	if err != nil {
		return list, err
	}
	transport := &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}
	get := func(ctx context.Context, n *Node, path string, into any) error {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+net.JoinHostPort(n.Address, apiServerPort)+path, nil)
		if err != nil {
			return err
		}
		response, err := transport.RoundTrip(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK {
			return fmt.Errorf("%s says %s", request.URL.Path, response.Status)
		} else if into == nil {
			return nil
		}
		return json.NewDecoder(response.Body).Decode(into)
	}

	type answer struct {
		node *Node
		err  error
	}
	controllers := where(nodes, func(n *Node) bool { return n.record().GetRoles().GetKubernetesController() != nil })
	answers := make(chan answer, len(controllers))
	race, cancel := context.WithCancel(ctx)
	defer cancel()
	for _, n := range controllers {
		go func() { answers <- answer{n, get(race, n, "/readyz", nil)} }()
	}
	var faults []string
	for range controllers {
		a := <-answers
		if a.err == nil {
			err := get(ctx, a.node, "/api/v1/nodes?resourceVersion=0", &list)
			return list, err
		}
		faults = append(faults, a.node.Name+": "+a.err.Error())
	}
	slices.Sort(faults)
	return list, fmt.Errorf("no apiserver is ready (%s)", strings.Join(faults, "; "))
}

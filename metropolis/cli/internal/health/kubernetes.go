package health

import "slices"

// Kubernetes is what an apiserver said, if the cluster has a quorum and a controller that runs.
type Kubernetes struct {
	// Silence says why no apiserver answered, and is empty if one did.
	Silence string
	// NotReady has, by name, why each worker's Node is not Ready.
	NotReady map[string]string
}

// ExpectsKubernetes reports whether there is an apiserver to ask.
func (s *Survey) ExpectsKubernetes() bool {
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

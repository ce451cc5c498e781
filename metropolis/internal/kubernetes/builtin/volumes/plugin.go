package volumes

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
	"metropolis.local/metropolis/internal/kubernetes/localpv"
	"metropolis.local/metropolis/internal/trust/identity"
	"metropolis.local/pkg/supervisor"
)

const (
	// socketPath is in the directory where the kubelet looks for plugins.
	socketPath = "/var/lib/kubelet/plugins_registry/" + localpv.Driver + ".sock"

	// freeStep rounds the free space in a report, so that few writes to the disk change it.
	freeStep = 64 * mib
)

// Plugin is the service that keeps a worker's volumes, and mounts them for the kubelet.
type Plugin struct {
	NodeID, Name string
	Volumes      kubernetes.Interface // may watch the PersistentVolumes that are labelled with NodeID
	Node         kubernetes.Interface // may watch and patch the Node
}

// Run serves until ctx ends. Volumes stay mounted after it returns.
func (p Plugin) Run(ctx context.Context) error {
	if err := os.MkdirAll(dataDir, 0o700); err != nil {
		return err
	}
	if err := removeFile(imagePath(draftName)); err != nil {
		return err
	}
	volumes := coreinformers.NewFilteredPersistentVolumeInformer(p.Volumes, 0, nil, func(o *metav1.ListOptions) {
		o.LabelSelector = identity.NodeIDLabel + "=" + p.NodeID
	})
	nodes := coreinformers.NewFilteredNodeInformer(p.Node, 0, nil, func(o *metav1.ListOptions) {
		o.FieldSelector = metav1.ObjectNameField + "=" + p.Name
	})
	server := &nodeServer{nodeID: p.NodeID, store: &store{}, reportDue: make(chan struct{}, 1), lookup: func(name string) *corev1.PersistentVolume {
		object, _, _ := volumes.GetStore().GetByKey(name) // nil if it is not there
		pv, _ := object.(*corev1.PersistentVolume)
		return pv
	}}
	supervisor.Start(ctx, "csi", func(ctx context.Context) error {
		if !cache.WaitFor(ctx, "", volumes.HasSyncedChecker()) {
			return ctx.Err()
		}
		return server.serve(ctx)
	})
	var faults Faults
	supervisor.Offer(ctx, &faults)
	supervisor.Offer(ctx, server)
	return follow(ctx, func(ctx context.Context) error {
		own := byName[corev1.PersistentVolume](volumes)
		r, err := server.store.reclaim(own)
		if err != nil {
			return err
		}
		faults.set(compareFiles(own, r))
		return p.publish(ctx, byName[corev1.Node](nodes)[p.Name], r)
	}, server.reportDue, volumes, nodes)
}

func (n *nodeServer) serve(ctx context.Context) error {
	if err := errors.Join(os.MkdirAll(filepath.Dir(socketPath), 0o750), removeFile(socketPath)); err != nil {
		return err
	}
	listener, err := net.Listen("unix", socketPath)
	if err != nil {
		return err
	}
	server := grpc.NewServer(grpc.WaitForHandlers(true))
	defer server.Stop()
	csi.RegisterNodeServer(server, n)
	registration.RegisterRegistrationServer(server, n)
	defer context.AfterFunc(ctx, server.Stop)()
	supervisor.Healthy(ctx)
	return errors.Join(server.Serve(listener), ctx.Err())
}

// reclaim erases the doomed volumes, and reports on what is left.
func (s *store) reclaim(volumes map[string]*corev1.PersistentVolume) (r report, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, pv := range volumes {
		if !localpv.Is(pv) {
			continue
		}
		if !localpv.Doomed(pv) {
			rememberClaim(pv)
		} else if err := erase(name); err == nil {
			r.Erased = append(r.Erased, name)
		} else if !errors.Is(err, errInUse) {
			return r, fmt.Errorf("erasing volume %s: %w", name, err)
		}
	}
	slices.Sort(r.Erased)
	r.Sizes, r.Free, err = s.survey()
	r.Free -= r.Free % freeStep
	return r, errors.Join(err, s.prune())
}

// publish puts a report on the Node, once the kubelet has made that.
func (p Plugin) publish(ctx context.Context, node *corev1.Node, r report) error {
	text, err := json.Marshal(r)
	if err != nil || node == nil || node.Annotations[reportKey] == string(text) {
		return err
	}
	patch, err := json.Marshal(map[string]any{"metadata": map[string]any{"annotations": map[string]string{reportKey: string(text)}}})
	if err != nil {
		return err
	}
	if _, err := p.Node.CoreV1().Nodes().Patch(ctx, p.Name, types.MergePatchType, patch, metav1.PatchOptions{}); !informercache.WrittenOrOvertaken(err) {
		return fmt.Errorf("reporting on Node %s: %w", p.Name, err)
	}
	return nil
}

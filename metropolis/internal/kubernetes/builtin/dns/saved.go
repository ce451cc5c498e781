package dns

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/coredns/coredns/plugin/kubernetes"
	"github.com/coredns/coredns/plugin/kubernetes/object"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

const (
	saveInterval = time.Second
	// saveShare lengthens the interval in a large cluster, so that saving takes at most one part in so many of a core.
	saveShare = 50
)

// A snapshot is all that the cluster's names follow from.
type snapshot struct {
	Serial    int64
	Services  []*object.Service
	Endpoints []*object.Endpoints // those of headless Services
}

// keepSaved writes the records to the file after each change, until ctx ends.
func (r *records) keepSaved(ctx context.Context, k *kubernetes.Kubernetes) {
	for savedAt := int64(0); ; {
		began := time.Now()
		// The plugin tells of changes by the second, so one in the second of the last save may have followed it.
		if serial := k.APIConn.Modified(kubernetes.ModifiedInternal); serial >= savedAt || began.Unix() < savedAt {
			if err := r.save(serial, k); err != nil {
				supervisor.Log(ctx).Warn("a restart will begin with older records", zap.Error(err))
			}
			savedAt = began.Unix()
		}
		select {
		case <-time.After(max(saveInterval, saveShare*time.Since(began))):
		case <-ctx.Done():
			return
		}
	}
}

func (r *records) save(serial int64, k *kubernetes.Kubernetes) error {
	s := snapshot{Serial: serial, Services: k.APIConn.ServiceList()}
	for _, service := range s.Services {
		if service.Headless() {
			s.Endpoints = append(s.Endpoints, k.APIConn.EpIndex(service.Index)...)
		}
	}
	data, err := json.Marshal(s)
	if err != nil {
		return err
	}
	return storage.Save(r.file, &storedv1.DNSRecords{Json: data})
}

// restore answers from what the last run saved, if anything.
func (r *records) restore(log *zap.Logger) error {
	var saved storedv1.DNSRecords
	if err := storage.LoadReplaceable(r.file, &saved, log); err != nil || len(saved.GetJson()) == 0 {
		return err
	}
	var s snapshot
	if err := json.Unmarshal(saved.GetJson(), &s); err != nil {
		return err
	}
	k, err := r.newPlugin()
	if err != nil {
		return err
	}
	k.APIConn = index(s)
	r.plugin.Set(k)
	return nil
}

// An indexed snapshot stands in for the plugin's informers.
type indexed struct {
	snapshot
	// These are by NAME.NAMESPACE and by IP address, which cannot be taken for each other.
	services   map[string][]*object.Service
	endpoints  map[string][]*object.Endpoints
	namespaces map[string]bool
}

func index(s snapshot) *indexed {
	x := &indexed{s, map[string][]*object.Service{}, map[string][]*object.Endpoints{}, map[string]bool{}}
	for _, service := range s.Services {
		x.namespaces[service.Namespace] = true
		for _, key := range append(slices.Clone(service.ClusterIPs), service.Index) {
			x.services[key] = append(x.services[key], service)
		}
	}
	for _, endpoints := range s.Endpoints {
		for _, key := range append(slices.Clone(endpoints.IndexIP), endpoints.Index) {
			x.endpoints[key] = append(x.endpoints[key], endpoints)
		}
	}
	return x
}

var errNotSaved = errors.New("it is not among the saved records")

func (x *indexed) ServiceList() []*object.Service               { return x.Services }
func (x *indexed) SvcIndex(key string) []*object.Service        { return x.services[key] }
func (x *indexed) SvcIndexReverse(ip string) []*object.Service  { return x.services[ip] }
func (x *indexed) EndpointsList() []*object.Endpoints           { return x.Endpoints }
func (x *indexed) EpIndex(key string) []*object.Endpoints       { return x.endpoints[key] }
func (x *indexed) EpIndexReverse(ip string) []*object.Endpoints { return x.endpoints[ip] }
func (x *indexed) Modified(kubernetes.ModifiedMode) int64       { return x.Serial }
func (*indexed) HasSynced() bool                                { return true }

// GetNamespaceByName knows those that have a Service.
func (x *indexed) GetNamespaceByName(name string) (*object.Namespace, error) {
	if !x.namespaces[name] {
		return nil, errNotSaved
	}
	return &object.Namespace{Name: name}, nil
}

// The rest is for options of the plugin that are off.

func (*indexed) SvcExtIndexReverse(string) []*object.Service                 { return nil }
func (*indexed) ServiceImportList() []*object.ServiceImport                  { return nil }
func (*indexed) SvcImportIndex(string) []*object.ServiceImport               { return nil }
func (*indexed) McEpIndex(string) []*object.MultiClusterEndpoints            { return nil }
func (*indexed) PodIndex(string) []*object.Pod                               { return nil }
func (*indexed) GetNodeByName(context.Context, string) (*corev1.Node, error) { return nil, errNotSaved }
func (*indexed) Run()                                                        {}
func (*indexed) Stop() error                                                 { return nil }

package volumes

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	"metropolis.local/metropolis/internal/storage"
	pb "metropolis.local/proto/metropolis/v1"
)

// refuseMissing keeps a pod from starting on a blank volume in place of its data. The kubelet makes an event of the error.
func refuseMissing(pv *corev1.PersistentVolume) error {
	if _, err := os.Stat(imagePath(pv.Name)); !created(pv) || !errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return status.Errorf(codes.NotFound, "the data of volume %s is missing from this node; to start again with a blank volume, run `kubectl annotate pv %[1]s %s-`",
		pv.Name, createdKey)
}

// listMissing tells `cluster health` of the volumes whose files are not in a report.
func listMissing(volumes map[string]*corev1.PersistentVolume, r report) error {
	var vitals pb.Vitals
	for _, name := range slices.Sorted(maps.Keys(volumes)) {
		pv := volumes[name]
		if _, exists := r.Sizes[name]; exists || !ours(pv) || !created(pv) || doomed(pv) {
			continue
		}
		missing := &pb.MissingVolume{Name: name}
		if claim := pv.Spec.ClaimRef; claim != nil {
			missing.Claim = claim.Namespace + "/" + claim.Name
		}
		vitals.MissingVolumes = append(vitals.MissingVolumes, missing)
	}
	data, err := proto.Marshal(&vitals)
	if err != nil {
		return err
	}
	return storage.WriteDerived(storage.MissingVolumesFile, data)
}

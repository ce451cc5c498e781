package volumes

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"metropolis.local/metropolis/internal/kubernetes/localpv"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// claimAttribute is the extended attribute in which a file remembers its claim, as a pb.VolumeFile. It
// outlasts the PersistentVolume, so that an operator can tell whose data it is.
const claimAttribute = "user.metropolis.claim"

// Files is the volumes' data on this node, for an operator. It needs no role and no API.
type Files struct {
	// Tree is where a Plugin may be running.
	Tree *supervisor.Tree
}

// List returns the files, sorted by name.
func (Files) List() (files []*pb.VolumeFile, err error) {
	entries, err := os.ReadDir(dataDir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && entry.Name() != draftName { // Otherwise it has just been erased.
			file := describeFile(entry.Name())
			file.Name, file.SizeBytes = entry.Name(), info.Size()
			files = append(files, file)
		}
	}
	return files, nil
}

// Erase implements NodeManagement.EraseVolume.
func (f Files) Erase(name string) error {
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return status.Errorf(codes.InvalidArgument, "%.80q is not a PersistentVolume's name", name)
	}
	for _, plugin := range supervisor.Offers[*nodeServer](f.Tree) {
		if plugin.lookup(name) != nil {
			return status.Errorf(codes.Aborted, "the PersistentVolume %s still exists", name)
		}
		defer plugin.askForReport()
		plugin.store.mu.Lock()
		defer plugin.store.mu.Unlock()
	}
	return refusal(erase(name))
}

// describeFile returns what a file remembers, which may be nothing.
func describeFile(name string) *pb.VolumeFile {
	var file pb.VolumeFile
	data := make([]byte, 1024) // A namespace and a name have at most 316 bytes.
	if n, err := unix.Getxattr(imagePath(name), claimAttribute, data); err != nil || proto.Unmarshal(data[:n], &file) != nil {
		return &pb.VolumeFile{}
	}
	return &file
}

// rememberClaim fails only where the file is absent or its disk takes no attribute. The volume works without.
func rememberClaim(pv *corev1.PersistentVolume) {
	now := &pb.VolumeFile{Claim: localpv.Claim(pv), Block: isBlock(pv.Spec.VolumeMode)}
	if data, err := proto.Marshal(now); err == nil && now.GetClaim() != "" && !proto.Equal(now, describeFile(pv.Name)) {
		_ = unix.Setxattr(imagePath(pv.Name), claimAttribute, data, 0)
	}
}

package cli

import (
	"bytes"
	"context"
	"crypto/sha256"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/cli/internal/contexts"
	"metropolis.local/metropolis/internal/control/backup"
	pb "metropolis.local/proto/metropolis/v1"
)

// backupState is what a cluster backs up to, and what goes wrong on the way.
type backupState struct {
	recipient backup.Recipient
	// The snapshot is damaged before the node takes its checksum, or after.
	damageBefore, damageAfter bool
	// cut ends the stream before its last message, with cutError.
	cut      bool
	cutError error
}

// withRecoveryKey saves a key as a bootstrap does, and returns its path and ID.
func (c *cluster) withRecoveryKey() (path, id string) {
	store := must(contexts.DefaultStore())
	recipient := must(backup.ParseRecipient(must(store.NewRecoveryKey("prod")).GetRecipient()))
	c.locked(func() { c.backups = backupState{recipient: recipient} })
	return store.RecoveryKeyPath("prod", recipient.KeyID()), recipient.KeyID()
}

func (s *services) sendBackup(content string, send func([]byte, *pb.Backup) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	var file bytes.Buffer
	must(0, backup.Write(&file, s.backups.recipient, nil, strings.NewReader(content)))
	data := file.Bytes()
	if s.backups.damageBefore {
		data[len(data)-1]++
	}
	sum := sha256.Sum256(data)
	if s.backups.damageAfter {
		data[len(data)-1]++
	}
	if err := send(data, nil); err != nil || s.backups.cut {
		return s.backups.cutError
	}
	return send(nil, &pb.Backup{ClusterName: "prod", KeyId: s.backups.recipient.KeyID(), Sha256: sum[:], SizeBytes: int64(len(data))})
}

func (s *services) TakeBackup(_ *pb.TakeBackupRequest, stream pb.Management_TakeBackupServer) error {
	return s.sendBackup("live", func(data []byte, b *pb.Backup) error {
		return stream.Send(&pb.TakeBackupResponse{Data: data, Backup: b})
	})
}

// ListSnapshots gives later nodes later revisions.
func (s *services) ListSnapshots(context.Context, *pb.ListSnapshotsRequest) (*pb.ListSnapshotsResponse, error) {
	revision := int64(s.address[len(s.address)-1] - '0')
	return &pb.ListSnapshotsResponse{Snapshots: []*pb.Snapshot{
		{Id: "new", Backup: &pb.Backup{Revision: 10 + revision}}, {Id: "old", Backup: &pb.Backup{Revision: revision}},
	}}, nil
}

func (s *services) FetchSnapshot(request *pb.FetchSnapshotRequest, stream pb.NodeManagement_FetchSnapshotServer) error {
	return s.sendBackup(s.self.GetName()+" "+request.GetId(), func(data []byte, b *pb.Backup) error {
		return stream.Send(&pb.FetchSnapshotResponse{Data: data, Backup: b})
	})
}

// backupHolds checks the content of a backup, and that it is alone in its directory.
func backupHolds(t *testing.T, path, keyPath, want string) {
	t.Helper()
	var got strings.Builder
	_, err := backup.Read(bytes.NewReader(must(os.ReadFile(path))), must(new(environment).recoveryKeys(keyPath)), &got)
	if files := must(os.ReadDir(filepath.Dir(path))); err != nil || got.String() != want || len(files) != 1 {
		t.Errorf("%s holds %q (%v), among %v; want %q alone", path, &got, err, files, want)
	}
}

func TestBackupNamesItsKey(t *testing.T) {
	c := newCluster(t, "cm")
	other, _ := c.withRecoveryKey()
	saved, id := c.withRecoveryKey()
	path, offline := filepath.Join(t.TempDir(), "my backup"), filepath.Join(t.TempDir(), "key")
	succeeds(t, "cluster backup", path).says(id, saved, "decrypted in full", "volumes are not in it")
	backupHolds(t, path, "", "live")

	must(0, os.Rename(saved, offline))
	succeeds(t, "cluster backup", path).says(id, "not here", "checksum was verified")
	backupHolds(t, path, offline, "live")
	succeeds(t, "cluster backup -o json --key", offline, path).says(offline, "decrypted in full")
	fails(t, "cluster backup --key", other, path).says("not this cluster's recovery key", id)
	fails(t, "cluster backup --key", path, path).says("no recovery key")
}

func TestAFailedBackupLeavesTheLastOne(t *testing.T) {
	c := newCluster(t, "cm")
	c.withRecoveryKey()
	path := filepath.Join(t.TempDir(), "backup")
	succeeds(t, "cluster snapshots fetch", path)
	for want, fault := range map[string]backupState{
		"SHA-256":                  {damageAfter: true},
		"truncated or damaged (":   {damageBefore: true},
		"ended the transfer early": {cut: true},
		"etcd is gone":             {cut: true, cutError: status.Error(codes.Unavailable, "etcd is gone")},
	} {
		c.locked(func() {
			fault.recipient = c.backups.recipient
			c.backups = fault
		})
		fails(t, "cluster backup", path).prints("").says(want, "was not written")
		backupHolds(t, path, "", "node-1 new")
	}
}

func TestBackupAsksBeforeItOverwritesAnythingElse(t *testing.T) {
	c := newCluster(t, "cm")
	key, _ := c.withRecoveryKey()
	dir := t.TempDir()
	path := filepath.Join(dir, "backup")
	fails(t, "cluster backup", key).says("is no backup", "--yes")
	fails(t, "cluster backup --yes", dir).says("not a plain file")
	fails(t, "cluster backup -").says("not a plain file")
	fails(t, "cluster backup", filepath.Join(dir, "absent/backup")).says("cannot write")
	succeeds(t, "cluster backup", path)

	newKey, _ := c.withRecoveryKey()
	fails(t, "cluster backup", path).says("a backup of another cluster", "--yes")
	backupHolds(t, path, key, "live")
	succeeds(t, "cluster backup --yes", path)
	backupHolds(t, path, newKey, "live")
}

func TestSnapshotsNeedNoQuorum(t *testing.T) {
	c := newCluster(t, "cm", "cm", "cm", "kw")
	c.withRecoveryKey()
	path := filepath.Join(t.TempDir(), "backup")
	succeeds(t, "node list")
	c.locked(func() { c.noQuorum = true })
	c.kill("node-3")

	fails(t, "cluster backup --timeout 1s", path).says("no quorum", "cluster snapshots")
	var listed []string
	for line := range strings.Lines(succeeds(t, "cluster snapshots").says("cannot list the snapshots of node-3").stdout) {
		listed = append(listed, strings.Fields(line)[:2]...)
	}
	if got, want := strings.Join(listed, " "), "NODE SNAPSHOT node-2 new node-1 new node-2 old node-1 old"; got != want {
		t.Errorf("listed %s, want %s", got, want)
	}
	fails(t, "cluster snapshots node-3").says("give its address")
	succeeds(t, "cluster snapshots fetch", path)
	backupHolds(t, path, "", "node-2 new")
	succeeds(t, "cluster snapshots fetch", path, c.address(1), "old")
	backupHolds(t, path, "", "node-1 old")
}

func TestInstallWritesOneRecoveryKey(t *testing.T) {
	isolate(t)
	install, target := installer(t)
	said := succeeds(t, install+"--bootstrap")
	paths := must(must(contexts.DefaultStore()).RecoveryKeyPaths())
	said.says(paths[0], "offline")
	key := must(new(environment).readRecoveryKey(paths[0]))

	must(0, os.Remove(paths[0]))
	succeeds(t, install+"--bootstrap --yes").says("still " + key.Recipient().KeyID())
	var file bytes.Buffer
	must(0, backup.Write(&file, must(backup.ParseRecipient(parametersOf(target).GetBootstrap().GetRecovery().GetRecipient())), nil, &bytes.Buffer{}))
	if _, err := backup.Read(&file, key, io.Discard); err != nil {
		t.Errorf("the first key does not serve the second disk: %v", err)
	}
}

package cli

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc"

	"metropolis.local/metropolis/cli/internal/contexts"
	"metropolis.local/metropolis/internal/control/backup"
	pb "metropolis.local/proto/metropolis/v1"
)

// A transfer is one backup on its way from a node, and what goes wrong with it.
type transfer struct {
	recipient backup.Recipient
	content   string
	// The snapshot is damaged before the node takes its checksum, or after.
	damageBefore, damageAfter bool
	// cut ends the stream before its last message.
	cut error

	grpc.ClientStream
	pieces []*pb.TakeBackupResponse
}

func (x *transfer) Recv() (piece *pb.TakeBackupResponse, err error) {
	if len(x.pieces) == 0 {
		return nil, cmp.Or(x.cut, io.EOF)
	}
	piece, x.pieces = x.pieces[0], x.pieces[1:]
	return piece, nil
}

func (x transfer) saveTo(t *testing.T, path string, d download) error {
	var file bytes.Buffer
	must(0, backup.Write(&file, x.recipient, nil, strings.NewReader(x.content)))
	data := file.Bytes()
	if x.damageBefore {
		data[len(data)-1]++
	}
	sum := sha256.Sum256(data)
	if x.damageAfter {
		data[len(data)-1]++
	}
	if x.pieces = []*pb.TakeBackupResponse{{Data: data}}; x.cut == nil {
		x.pieces = append(x.pieces, &pb.TakeBackupResponse{Backup: &pb.Backup{KeyId: x.recipient.KeyID(), Sha256: sum[:]}})
	}
	d.environment = cmp.Or(d.environment, &environment{})
	d.stdout, d.stderr, d.output = io.Discard, io.Discard, formatTable
	return d.save(t.Context(), &session{store: must(contexts.DefaultStore())}, path, func(w io.Writer) (*pb.Backup, error) {
		return receiveBackup(t.Context(), d.environment, &x, w)
	})
}

// newRecoveryKey saves a key as a bootstrap does.
func newRecoveryKey() (recipient backup.Recipient, path string) {
	store := must(contexts.DefaultStore())
	recipient = must(backup.ParseRecipient(must(store.NewRecoveryKey("prod")).GetRecipient()))
	return recipient, store.RecoveryKeyPath("prod", recipient.KeyID())
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got %v, want %q", err, part)
	}
}

func TestAFailedBackupLeavesTheLastOne(t *testing.T) {
	isolate(t)
	_, other := newRecoveryKey()
	recipient, _ := newRecoveryKey()
	path := filepath.Join(t.TempDir(), "my backup")
	must(0, transfer{recipient: recipient, content: "first"}.saveTo(t, path, download{}))
	for want, fault := range map[string]transfer{
		"SHA-256":                  {damageAfter: true},
		"truncated or damaged (":   {damageBefore: true},
		"ended the transfer early": {cut: io.EOF},
		"etcd is gone":             {cut: errors.New("etcd is gone")},
	} {
		fault.recipient, fault.content = recipient, "second"
		wantError(t, fault.saveTo(t, path, download{}), want)
		backupHolds(t, path, "", "first")
	}
	wantError(t, transfer{recipient: recipient}.saveTo(t, path, download{keyFile: other}), "not this cluster's recovery key")
	wantError(t, transfer{recipient: recipient}.saveTo(t, path, download{keyFile: path}), "no recovery key")
	backupHolds(t, path, "", "first")
}

func TestBackupAsksBeforeItOverwritesAnythingElse(t *testing.T) {
	isolate(t)
	recipient, key := newRecoveryKey()
	dir := t.TempDir()
	path, x := filepath.Join(dir, "backup"), transfer{recipient: recipient, content: "live"}
	for target, want := range map[string]string{key: "--yes", dir: "not a plain file", "-": "not a plain file", dir + "/absent/backup": "cannot write"} {
		wantError(t, x.saveTo(t, target, download{}), want)
	}
	must(0, x.saveTo(t, path, download{}))

	var newKey string
	x.recipient, newKey = newRecoveryKey()
	wantError(t, x.saveTo(t, path, download{}), "--yes")
	backupHolds(t, path, key, "live")
	must(0, x.saveTo(t, path, download{environment: &environment{yes: true}}))
	backupHolds(t, path, newKey, "live")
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

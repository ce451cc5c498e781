package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"

	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/internal/control/backup"
	"metropolis.local/metropolis/internal/system/install"
	pb "metropolis.local/proto/metropolis/v1"
)

const noVolumes = "The contents of volumes are not in it: back those up separately."

func newBackupCommand(env *environment) *cobra.Command {
	d := &download{environment: env}
	cmd := &cobra.Command{
		Use:   "backup FILE",
		Short: "Write an encrypted backup of the cluster's state, without the contents of volumes",
		Long: "It holds every Kubernetes object, the cluster's keys, its users and its nodes' records. " + noVolumes + "\n" +
			"Only the recovery key opens it, but taking it needs no key.",
		Args: arguments(1, 1),
		RunE: env.withSession(0, func(ctx context.Context, s *session, args []string) error {
			return d.save(ctx, s, args[0], func(w io.Writer) (*pb.Backup, error) { return s.takeBackup(ctx, w) })
		}),
	}
	cmd.Flags().StringVar(&d.keyFile, "key", "", keyUsage)
	return cmd
}

// takeBackup bounds only the wait for a curator, since the transfer takes as long as etcd is large.
func (s *session) takeBackup(ctx context.Context, w io.Writer) (*pb.Backup, error) {
	query, cancel := s.env.limit(ctx, queryTimeout)
	defer cancel()
	if _, err := s.api.AllNodes(query); client.Transient(err) {
		return nil, fmt.Errorf("%w\nWith no quorum, `metroctl cluster snapshots` lists the backups that the members keep", err)
	} else if err != nil {
		return nil, err
	}
	stream, err := s.api.TakeBackup(ctx, &pb.TakeBackupRequest{})
	if err != nil {
		return nil, err
	}
	return receiveBackup(ctx, s.env, stream, w)
}

// backupPiece is a message of TakeBackup or FetchSnapshot.
type backupPiece[Reply any] interface {
	*Reply
	GetData() []byte
	GetBackup() *pb.Backup
}

func receiveBackup[Reply any, Piece backupPiece[Reply]](ctx context.Context, env *environment, stream grpc.ServerStreamingClient[Reply], w io.Writer) (*pb.Backup, error) {
	var described *pb.Backup
	var size int64
	err := receive(ctx, stream, false, func(reply *Reply) error {
		n, err := w.Write(Piece(reply).GetData())
		described, size = Piece(reply).GetBackup(), size+int64(n)
		env.progressf("Received %s", install.FormatSize(size))
		return err
	})
	if err == nil && described == nil {
		err = errors.New("the node ended the transfer early")
	}
	return described, err
}

// download puts one backup in a file.
type download struct {
	*environment
	keyFile string // --key

	// The recovery keys at hand, and where they are.
	keys     backup.Keys
	keyPaths []string
}

// savedBackup is the result of a download.
type savedBackup struct {
	File   string  `json:"file"`
	Backup message `json:"backup"`
	// KeyFile is the key that the file was decrypted with. Without one, only its checksum was verified.
	KeyFile string `json:"key_file,omitempty"`
}

// save gives the file its name only once it is whole, on disk and verified.
func (d *download) save(ctx context.Context, s *session, path string, fetch func(io.Writer) (*pb.Backup, error)) error {
	if d.keyFile == "" {
		d.keys, d.keyPaths = d.savedRecoveryKeys(s.store)
	} else if key, err := d.readRecoveryKey(d.keyFile); err != nil {
		return err
	} else {
		d.keys, d.keyPaths = backup.Keys{key}, []string{d.keyFile}
	}
	earlier, err := d.checkTarget(ctx, path)
	if err != nil {
		return err
	}
	f, err := os.CreateTemp(filepath.Dir(path), ".metroctl-partial-")
	if err != nil {
		return fmt.Errorf("cannot write %s: %w", path, errors.Unwrap(err))
	}
	defer func() { _, _ = f.Close(), os.Remove(f.Name()) }()

	described, err := fetch(f)
	if err != nil {
		return fmt.Errorf("%s was not written: %w", path, err)
	}
	keyPath, err := d.verify(f, described)
	if err != nil {
		return fmt.Errorf("%s was not written: %w", path, err)
	}
	if earlier != "" && earlier != described.GetKeyId() {
		if err := d.confirm(ctx, fmt.Sprintf("%s is a backup of another cluster, and this overwrites it.", path)); err != nil {
			return err
		}
	}
	if err := errors.Join(f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := os.Rename(f.Name(), path); err != nil {
		return err
	}
	syncDirectory(filepath.Dir(path))
	return d.report(path, described, keyPath)
}

// checkTarget asks before a file that is no backup is lost. If it is one, it returns the ID of its key.
func (d *download) checkTarget(ctx context.Context, path string) (keyID string, err error) {
	info, err := os.Lstat(path)
	switch {
	case path == "" || path == "-" || err == nil && !info.Mode().IsRegular():
		return "", fmt.Errorf("%q is not a plain file: a backup is written beside its name, verified, and then renamed", path)
	case errors.Is(err, fs.ErrNotExist), err == nil && info.Size() == 0:
		return "", nil
	}
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = f.Close() }()
	if keyID = backup.KeyID(f); keyID == "" {
		err = d.confirm(ctx, fmt.Sprintf("%s is no backup, and this overwrites it.", path))
	}
	return keyID, err
}

// verify reads f back, and compares it with what the node wrote. If the key is at hand, it also
// decrypts all of it, and returns the key's path.
func (d *download) verify(f *os.File, described *pb.Backup) (keyPath string, err error) {
	d.progressf("Verifying")
	digest := backup.NewDigest()
	if _, err := f.Seek(0, io.SeekStart); err != nil {
		return "", err
	}
	if _, err := io.Copy(digest, f); err != nil {
		return "", err
	}
	if !bytes.Equal(digest.Sum(), described.GetSha256()) {
		return "", fmt.Errorf("%w: its SHA-256 is not the one that the node recorded", backup.ErrDamaged)
	}
	for i, key := range d.keys {
		if key.Recipient().KeyID() == described.GetKeyId() {
			_, err := backup.Read(io.NewSectionReader(f, 0, digest.Size()), key, io.Discard)
			return d.keyPaths[i], err
		}
	}
	if d.keyFile != "" {
		return "", fmt.Errorf("%s is not this cluster's recovery key, which has the ID %s", d.keyFile, described.GetKeyId())
	}
	return "", nil
}

func (d *download) report(path string, described *pb.Backup, keyPath string) (err error) {
	if d.output != formatTable {
		err = d.show(savedBackup{path, message{described}, keyPath}, nil)
	} else {
		err = d.printf("%s holds the cluster %s as of %s: revision %d, %s", path, described.GetClusterName(),
			described.GetTime().AsTime().Format(time.RFC3339), described.GetRevision(), install.FormatSize(described.GetSizeBytes()))
	}
	if keyPath == "" {
		d.notef("Only the recovery key %s opens it. That key is not here, so its checksum was verified, and it was not decrypted.", described.GetKeyId())
	} else {
		d.notef("It was decrypted in full, as a check. Only the recovery key %s opens it: %s", described.GetKeyId(), keyPath)
	}
	d.notef(noVolumes)
	return err
}

// syncDirectory makes a rename durable, where the system has a way to.
func syncDirectory(path string) {
	if dir, err := os.Open(path); err == nil {
		_, _ = dir.Sync(), dir.Close()
	}
}

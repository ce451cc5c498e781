//go:build unix

package storage

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/google/renameio/v2"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// format is the version of every durable file that this build writes, and the newest that it reads.
const format = 1

var (
	// ErrDamaged means that a file is not what was saved.
	ErrDamaged = errors.New("damaged")
	// ErrNewerFormat means that a later release wrote a file. It must be left as it is.
	ErrNewerFormat = errors.New("written by a newer release")
)

// Save replaces the file at path. After a power cut it holds the old message or the new one, and
// the new one if Save had returned.
func Save(path string, m proto.Message) error {
	content, err := proto.Marshal(m)
	if err != nil {
		return fmt.Errorf("encode %s: %w", path, err)
	}
	// The type goes last. In the usual order, a file cut off after it would read as an empty message.
	data, bodyErr := proto.Marshal(&storedv1.File{Format: format, Content: content, Checksum: checksum(format, content)})
	tail, tailErr := proto.Marshal(&storedv1.File{Type: string(proto.MessageName(m))})
	if err := errors.Join(bodyErr, tailErr); err != nil {
		return fmt.Errorf("encode %s: %w", path, err)
	}
	dir := filepath.Dir(path)
	if err := renameio.WriteFile(path, append(data, tail...), 0o600, renameio.WithTempDir(dir)); err != nil {
		return fmt.Errorf("save %s: %w", path, err)
	}
	return SyncDir(dir)
}

// Load reads into m what Save wrote at path.
func Load(path string, m proto.Message) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var file storedv1.File
	switch {
	case proto.Unmarshal(data, &file) != nil, file.GetChecksum() != checksum(file.GetFormat(), file.GetContent()), file.GetFormat() == 0:
		return fmt.Errorf("%s is %w", path, ErrDamaged)
	case file.GetFormat() > format:
		return fmt.Errorf("%s was %w: its format is %d, and this one reads up to %d", path, ErrNewerFormat, file.GetFormat(), format)
	case file.GetType() != string(proto.MessageName(m)):
		return fmt.Errorf("%s is %w: it holds a %q", path, ErrDamaged, file.GetType())
	}
	if err := proto.Unmarshal(file.GetContent(), m); err != nil {
		return fmt.Errorf("%s is %w: %w", path, ErrDamaged, err)
	}
	return nil
}

// LoadReplaceable is Load for what the cluster can tell the node again. It leaves m empty if the
// file is absent or damaged, and sets a damaged one aside.
func LoadReplaceable(path string, m proto.Message, log *zap.Logger) error {
	err := Load(path, m)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case errors.Is(err, ErrDamaged):
		proto.Reset(m)
		aside := path + ".damaged-" + time.Now().UTC().Format("20060102T150405")
		log.Warn("setting a damaged file aside", zap.Error(err), zap.String("as", aside))
		return os.Rename(path, aside)
	}
	return err
}

// Erase removes a durable file, so that no power cut brings it back. It may be absent.
func Erase(path string) error {
	if err := os.Remove(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return SyncDir(filepath.Dir(path))
}

// checksum is seeded with the format, so that a damaged format does not pass for a newer one.
// In format 1 it is the plain CRC-32C.
func checksum(format uint32, content []byte) uint32 {
	return crc32.Update(format-1, crc32.MakeTable(crc32.Castagnoli), content)
}

// SyncDir makes a rename or removal in dir durable.
func SyncDir(dir string) error {
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

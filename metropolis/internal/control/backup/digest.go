package backup

import (
	"cmp"
	"crypto/sha256"
	"hash"

	pb "metropolis.local/proto/metropolis/v1"
)

// Digest is an io.Writer that measures a backup file. It is all that can be checked without the key.
type Digest struct {
	hash hash.Hash
	size int64
}

// NewDigest returns the digest of no bytes.
func NewDigest() *Digest { return &Digest{hash: sha256.New()} }

func (d *Digest) Write(p []byte) (int, error) {
	d.size += int64(len(p))
	return d.hash.Write(p)
}

// Size is how many bytes have been written.
func (d *Digest) Size() int64 { return d.size }

// Sum is their SHA-256.
func (d *Digest) Sum() []byte { return d.hash.Sum(nil) }

// NewestFirst orders backups by the writes that they hold. Time only breaks ties, since clocks can be wrong.
func NewestFirst(a, b *pb.Backup) int {
	return cmp.Or(
		cmp.Compare(b.GetEpoch(), a.GetEpoch()),
		cmp.Compare(b.GetRevision(), a.GetRevision()),
		b.GetTime().AsTime().Compare(a.GetTime().AsTime()),
	)
}

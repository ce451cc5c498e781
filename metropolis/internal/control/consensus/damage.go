package consensus

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// corruptMark is a file in a member's data. It has the data set aside, not erased, when the member goes.
	corruptMark = "condemned"
	// asideDir holds the data of the last member that was given up as damaged.
	asideDir       = storage.StateDir + "/etcd.damaged"
	replaceTimeout = 15 * time.Second
	// lostLog is in raft's last words when the leader knows of entries that this member once had.
	lostLog = "Was the raft log corrupted, truncated, or lost?"
)

// vet returns nil only if etcd may start from what is on disk.
func (m *Member) vet(ctx context.Context, membership *storedv1.Membership) error {
	var why string
	if hasLog(dataDir(m.ID)) {
		why = findDamage(ctx, dataDir(m.ID))
	} else if membership.GetJoined() {
		why = "its log is gone"
	}
	if why == "" {
		return storage.Erase(filepath.Join(dataDir(m.ID), corruptMark))
	}
	m.markCorrupt(ctx, why)
	<-ctx.Done() // That ends this run of the role.
	return ctx.Err()
}

// markCorrupt stops this member's etcd for as long as the role runs. It moves no data: until the other
// members have removed the member, that may be the only copy.
func (m *Member) markCorrupt(ctx context.Context, why string) {
	supervisor.Log(ctx).Error("etcd's data is damaged", zap.String("why", why))
	if err := os.WriteFile(filepath.Join(dataDir(m.ID), corruptMark), nil, 0o600); err != nil && !errors.Is(err, fs.ErrNotExist) {
		supervisor.Log(ctx).Warn("the data will not be set aside once it is replaced", zap.Error(err))
	}
	m.damage.Set(why)
}

// parseEtcd reads etcd's log, and listens for the damage that only its peers can reveal.
func (m *Member) parseEtcd(ctx context.Context) func(string) (zapcore.Level, string) {
	return func(line string) (zapcore.Level, string) {
		level, message := supervisor.ParseJSON(line)
		if level == zapcore.PanicLevel && strings.HasPrefix(message, "tocommit(") && strings.Contains(message, lostLog) {
			m.markCorrupt(ctx, "its log has lost entries that it had acknowledged")
		}
		return level, message
	}
}

// reseed stands in for the role while the data is damaged. It is never healthy, and ends with the membership.
func (m *Member) reseed(ctx context.Context, why string) error {
	damaged := "etcd's data is damaged (" + why + ")"
	supervisor.Note(ctx, damaged)
	supervisor.Start(ctx, "reseed", func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, replaceTimeout)
		defer cancel()
		supervisor.Note(ctx, "asking the other members to replace this one")
		if _, err := m.Curator.ReplaceSeat(ctx, &pb.ReplaceSeatRequest{MemberId: m.ID}); err != nil {
			return fmt.Errorf("%s, and is kept until a quorum of other members can replace it. "+
				"If there will be none, use `metroctl cluster recover` on a sound member, or `metroctl cluster restore`: %w", damaged, err)
		}
		return nil
	})
	<-ctx.Done()
	return ctx.Err()
}

// discard gets rid of the data of a former member. If that was marked corrupt it takes the place of aside,
// provided that the disk then has room for its successor to be copied and defragmented.
func discard(ctx context.Context, dir, aside string) error {
	log := supervisor.Log(ctx).With(zap.String("member", filepath.Base(dir)))
	if isMarkedCorrupt(dir) {
		if err := storage.RemoveTree(aside); err != nil {
			return err
		}
		if fitsTwiceMore(dir) {
			log.Warn("setting the damaged data of a former member aside", zap.String("as", aside))
			return os.Rename(dir, aside)
		}
		log.Warn("there is no room to set the damaged data aside")
	}
	log.Info("erasing the data of a former member")
	return storage.RemoveTree(dir)
}

func fitsTwiceMore(dir string) bool {
	size, _ := storage.TreeSize(dir) // What cannot be read does not count.
	_, free, err := storage.Space(dir)
	return err == nil && free >= 2*size
}

func isMarkedCorrupt(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, corruptMark))
	return err == nil
}

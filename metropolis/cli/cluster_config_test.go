package cli

import (
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	"metropolis.local/metropolis/internal/config"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestSettingsOfALaterReleaseAreNoticed(t *testing.T) {
	settings := config.Default()
	settings.Registries = []*pb.ClusterSettings_Registry{{Host: "a.test"}}
	if hasUnknown(settings.ProtoReflect()) {
		t.Error("it finds one in this release's")
	}
	settings.Registries[0].ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 9999, protowire.VarintType), 1))
	if !hasUnknown(settings.ProtoReflect()) {
		t.Error("it misses one in a list")
	}
}

package curator

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/trust/rpc"
	pb "metropolis.local/proto/metropolis/v1"
)

const historyLength = 20

func generationID(generation uint64) string { return strconv.FormatUint(generation, 10) }

// history returns the settings that users have replaced, the oldest first.
func (r *records) history() []*pb.PastSettings {
	return slices.SortedFunc(maps.Values(r.pastSettings), func(a, b *pb.PastSettings) int {
		return cmp.Compare(a.GetGeneration(), b.GetGeneration())
	})
}

// keepInHistory adds the latest settings, which user is about to replace, and drops the oldest.
func (r *records) keepInHistory(b *batch, user string) {
	generation, settings := r.wished()
	b.put(pastSettingsKey+generationID(generation), &pb.PastSettings{
		Generation: generation, Settings: settings, Replaced: timestamppb.Now(), ReplacedBy: user,
	})
	history := r.history()
	for _, past := range history[:max(0, len(history)+1-historyLength)] {
		b.delete(pastSettingsKey + generationID(past.GetGeneration()))
	}
}

func (s *server) GetSettingsHistory(context.Context, *pb.GetSettingsHistoryRequest) (*pb.GetSettingsHistoryResponse, error) {
	var response pb.GetSettingsHistoryResponse
	for _, past := range read(s.store, (*records).history) {
		past = proto.CloneOf(past)
		past.Settings = config.HidePasswords(past.GetSettings())
		response.History = append(response.History, past)
	}
	return &response, nil
}

func (s *server) RestoreSettings(ctx context.Context, request *pb.RestoreSettingsRequest) (*pb.RestoreSettingsResponse, error) {
	var response pb.RestoreSettingsResponse
	return &response, s.store.edit(ctx, func(r *records, b *batch) (err error) {
		past := r.pastSettings[generationID(request.GetGeneration())]
		if past == nil {
			return status.Errorf(codes.NotFound, "the history has no settings of generation %d", request.GetGeneration())
		}
		response.SettingsGeneration, err = r.replaceSettings(b, past.GetSettings(), request.ExpectedGeneration, rpc.CallerOf(ctx).Name)
		return err
	})
}

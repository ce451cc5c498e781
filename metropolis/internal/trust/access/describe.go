package access

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"

	"metropolis.local/metropolis/internal/trust/identity"
	pb "metropolis.local/proto/metropolis/v1"
)

// call is a call to be recorded. Its request and its response may be nil.
type call struct {
	method            string
	request, response any
	ended             codes.Code
}

// String reads like "UpdateNodeRoles kubernetes_worker=false". Text and bytes get in only from a
// field that is marked as recorded, so a new method cannot leak a secret by oversight.
func (c call) String() string {
	words := []string{path.Base(c.method)}
	if request, ok := c.request.(proto.Message); ok {
		words = append(words, arguments(request.ProtoReflect(), true)...)
	}
	if response, ok := c.response.(proto.Message); ok {
		words = append(words, arguments(response.ProtoReflect(), false)...)
	}
	if c.ended != codes.OK {
		words = append(words, "(ended early)")
	}
	return strings.Join(words, " ")
}

// nodeID returns the node that the request names, if any.
func (c call) nodeID() string {
	request, ok := c.request.(interface{ GetNode() *pb.NodeSelector })
	if !ok {
		return ""
	}
	if key := request.GetNode().GetPublicKey(); key != nil {
		return identity.NodeID(key)
	}
	return request.GetNode().GetId()
}

// arguments spells out the recorded fields in and beneath m, and with scalars, also m's own
// numbers, enums and booleans.
func arguments(m protoreflect.Message, scalars bool) (words []string) {
	for _, field := range fieldsSet(m) {
		recorded, _ := proto.GetExtension(field.Options(), pb.E_Recorded).(bool)
		switch nested := field.Message() != nil; {
		case recorded, scalars && !nested && field.Kind() != protoreflect.StringKind && field.Kind() != protoreflect.BytesKind:
			words = append(words, fmt.Sprintf("%s=%s", field.Name(), spellField(field, m.Get(field))))
		case nested && field.Cardinality() != protoreflect.Repeated:
			words = append(words, arguments(m.Get(field).Message(), false)...)
		}
	}
	return words
}

func fieldsSet(m protoreflect.Message) (fields []protoreflect.FieldDescriptor) {
	m.Range(func(field protoreflect.FieldDescriptor, _ protoreflect.Value) bool {
		fields = append(fields, field)
		return true
	})
	slices.SortFunc(fields, func(a, b protoreflect.FieldDescriptor) int { return cmp.Compare(a.Number(), b.Number()) })
	return fields
}

func spellField(field protoreflect.FieldDescriptor, value protoreflect.Value) string {
	var items []string
	switch {
	case field.IsMap():
		value.Map().Range(func(key protoreflect.MapKey, item protoreflect.Value) bool {
			items = append(items, key.String()+":"+spell(field.MapValue(), item))
			return true
		})
		slices.Sort(items)
	case field.IsList():
		for i := range value.List().Len() {
			items = append(items, spell(field, value.List().Get(i)))
		}
	default:
		return spell(field, value)
	}
	return strings.Join(items, ",")
}

// spell gives an enum's value without the enum's name, and a message as the names of its fields.
func spell(field protoreflect.FieldDescriptor, value protoreflect.Value) string {
	if enum := field.Enum(); enum != nil && enum.Values().ByNumber(value.Enum()) != nil {
		prefix := strings.TrimSuffix(string(enum.Values().Get(0).Name()), "UNSPECIFIED")
		return strings.ToLower(strings.TrimPrefix(string(enum.Values().ByNumber(value.Enum()).Name()), prefix))
	}
	if field.Message() == nil {
		return value.String()
	}
	if duration, ok := value.Message().Interface().(*durationpb.Duration); ok {
		return duration.AsDuration().String()
	}
	var names []string
	for _, inner := range fieldsSet(value.Message()) {
		names = append(names, string(inner.Name()))
	}
	return strings.Join(names, ",")
}

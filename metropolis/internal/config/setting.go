package config

import (
	"cmp"
	"strings"

	"github.com/goccy/go-yaml"
	"google.golang.org/protobuf/proto"
	protoreflect "google.golang.org/protobuf/reflect/protoreflect"
)

// A setting ties a key of the cluster file to a field of the proto. A repeated field is a list.
type setting struct {
	key string
	// field is the path from the enclosing section's message, if that is not the key.
	field string
	// format is plain text if it is nil.
	format format
	// initial is the default, as a file would give it.
	initial string
	// meaning is for the reference.
	meaning string
	// within has the keys of a section.
	within []setting
}

// locate returns the setting's field, and the message in section that holds it.
func (s setting) locate(section protoreflect.Message) (protoreflect.Message, protoreflect.FieldDescriptor) {
	names := strings.Split(cmp.Or(s.field, s.key), ".")
	for _, name := range names[:len(names)-1] {
		section = section.Mutable(section.Descriptor().Fields().ByName(protoreflect.Name(name))).Message()
	}
	return section, section.Descriptor().Fields().ByName(protoreflect.Name(names[len(names)-1]))
}

func (s setting) formatOrText() format { return cmp.Or[format](s.format, plainText{}) }

// shapeOf returns what reads these keys into section. That adds empty messages to it: see dropEmpty.
func shapeOf(settings []setting, section protoreflect.Message) mapping {
	keys := mapping{}
	for _, s := range settings {
		keys[s.key] = s.shape(s.locate(section))
	}
	return keys
}

func (s setting) shape(m protoreflect.Message, field protoreflect.FieldDescriptor) shape {
	store := func(put func(protoreflect.Value)) scalar {
		return func(text string) error {
			value, err := s.formatOrText().parse(text)
			if err == nil {
				put(value)
			}
			return err
		}
	}
	switch {
	case s.within != nil && field.IsList():
		return list(func() shape { return shapeOf(s.within, m.Mutable(field).List().AppendMutable().Message()) })
	case s.within != nil:
		return shapeOf(s.within, m.Mutable(field).Message())
	case field.IsList():
		return list(func() shape { return store(m.Mutable(field).List().Append) })
	}
	return store(func(value protoreflect.Value) { m.Set(field, value) })
}

// setDefaults panics on a default that its own format refuses.
func setDefaults(settings []setting, section protoreflect.Message) {
	for _, s := range settings {
		switch m, field := s.locate(section); {
		case s.within != nil && !field.IsList():
			setDefaults(s.within, m.Mutable(field).Message())
		case s.initial != "":
			if err := s.shape(m, field).(scalar)(s.initial); err != nil {
				panic(err)
			}
		}
	}
}

// dropEmpty removes the sections that hold nothing, so that files which mean the same give equal settings.
func dropEmpty(m protoreflect.Message) {
	m.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.Message() == nil || field.Message().ParentFile() != m.Descriptor().ParentFile():
		case field.IsList():
			for i := range value.List().Len() {
				dropEmpty(value.List().Get(i).Message())
			}
		default:
			if dropEmpty(value.Message()); proto.Size(value.Message().Interface()) == 0 {
				m.Clear(field)
			}
		}
		return true
	})
}

// spell returns every key with its value in section, to which it adds empty messages.
func spell(settings []setting, section protoreflect.Message) (keys yaml.MapSlice) {
	for _, s := range settings {
		keys = append(keys, yaml.MapItem{Key: s.key, Value: s.value(s.locate(section))})
	}
	return keys
}

func (s setting) value(m protoreflect.Message, field protoreflect.FieldDescriptor) any {
	switch {
	case s.within != nil && field.IsList():
		return each(m.Get(field).List(), func(item protoreflect.Value) yaml.MapSlice { return spell(s.within, item.Message()) })
	case s.within != nil:
		return spell(s.within, m.Mutable(field).Message())
	case field.IsList():
		return each(m.Get(field).List(), s.formatOrText().show)
	}
	return s.formatOrText().show(m.Get(field))
}

func each[T any](items protoreflect.List, convert func(protoreflect.Value) T) (converted []T) {
	for i := range items.Len() {
		converted = append(converted, convert(items.Get(i)))
	}
	return converted
}
